//! The code that hawser-gen writes: one module for each ABI, which knows that ABI as `A`.
//!
//! Every entry point is unsafe on the same terms: its arguments are what the MPI standard requires of a
//! C caller, apart from the mistakes that it checks for.
// Every row is emitted by the same rules, whatever they simplify to.
#![allow(clippy::all, unsafe_op_in_unsafe_fn, unused_parens, non_upper_case_globals, non_snake_case)]

use std::ffi::{c_char, c_int, c_void};

use hawser_core::check::{Arguments, Flow, Manner, Role, Synchronisation};
use hawser_core::health::calls;
use hawser_core::profile::{self, Call, Class, Procedure, Target, Traffic};
use hawser_core::{CommId, GroupId, MessageId, OpId, RequestId, TypeId, WinId};
use hawser_data::{BuiltinOp, Primitive};
use hawser_proto::ErrorClass;

use crate::abi::Abi;
use crate::arg::{self, Array, Buffer, Form, Text};
use crate::body::collective;
use crate::body::environment::require_running;
use crate::body::errhandler::{ErrhandlerId, Owner, raise};
use crate::body::error_codes::ClassRow;
use crate::body::file::FileId;
use crate::body::info::InfoId;
use crate::body::session::SessionId;
use crate::body::staging::{self, Purpose};
use crate::checked::{self, Outputs};
use crate::failure::Outcome;
use crate::handle::{Handle, Predefined};
use crate::profiled::{choose, started};
use crate::status::CStatus;

pub use facts::Facts;

// The trait lists every constant of the table, whether or not a body needs it.
#[allow(dead_code)]
mod facts {
    use super::*;
    include!(concat!(env!("OUT_DIR"), "/facts.rs"));
}

mod standard {
    use super::*;
    use crate::abi::standard::Standard as A;
    include!(concat!(env!("OUT_DIR"), "/standard.rs"));
}

mod openmpi {
    use super::*;
    use crate::abi::openmpi::{Object, OpenMpi as A};
    include!(concat!(env!("OUT_DIR"), "/openmpi.rs"));
}

mod mpich {
    use super::*;
    use crate::abi::mpich::Mpich as A;
    include!(concat!(env!("OUT_DIR"), "/mpich.rs"));
}
