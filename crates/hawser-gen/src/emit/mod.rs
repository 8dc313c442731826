//! The emitters. Each turns the tables into the text of one kind of file.

mod checked;
pub mod entries;
pub mod facts;
pub mod header;
pub mod link;
mod profiled;
