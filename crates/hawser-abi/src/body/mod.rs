//! The bodies of the procedures, in the modules that the table names.
// The standard chooses the parameters.
#![allow(clippy::too_many_arguments)]

pub mod access;
pub mod attribute;
pub mod buffer;
pub mod collective;
pub mod comm;
pub mod constructor;
pub mod contents;
pub mod datatype;
pub mod environment;
pub mod errhandler;
pub mod error_codes;
pub mod extension;
pub mod file;
pub mod file_access;
pub mod fortran;
pub mod generalized;
pub mod gpu_queries;
pub mod graph;
pub mod group;
pub mod handle;
pub mod hardware;
pub mod info;
pub mod intercomm;
pub mod name;
pub mod neighbour;
pub mod op;
pub mod p2p;
pub mod partitioned;
pub mod process;
pub mod representation;
pub mod request;
pub mod selection;
pub mod session;
pub mod staging;
pub mod status;
mod strict;
pub mod survivors;
pub mod tool;
pub mod topology;
pub mod user_state;
pub mod window;
