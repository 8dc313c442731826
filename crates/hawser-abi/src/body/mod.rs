//! The bodies of the procedures, in the modules that the table names.
// The standard chooses the parameters.
#![allow(clippy::too_many_arguments)]

pub mod attribute;
pub mod collective;
pub mod comm;
pub mod constructor;
pub mod contents;
pub mod datatype;
pub mod environment;
pub mod errhandler;
pub mod error_codes;
pub mod file;
pub mod fortran;
pub mod group;
pub mod handle;
pub mod info;
pub mod name;
pub mod op;
pub mod p2p;
pub mod request;
pub mod status;
pub mod topology;
