//! Why a procedure failed, with what the error handler needs beyond the [`Error`] itself.

use std::ffi::c_int;

use hawser_core::CommId;
use hawser_proto::{Error, error};

use crate::body::errhandler::{ErrhandlerId, Owner};

/// One pointer wide, so that an `Outcome<()>` comes back in a register.
pub struct Failure(pub Box<Details>);

pub struct Details {
    pub error: Error,
    /// The handler that was given for an object which could not be made.
    pub handler: Option<(Owner, ErrhandlerId)>,
    /// The communicator whose handler applies, when the procedure's arguments do not name it.
    pub comm: Option<CommId>,
}

pub type Outcome<T> = Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn on(comm: Option<CommId>, error: Error) -> Self {
        Self(Box::new(Details { error, handler: None, comm }))
    }

    /// Passes on what one of the user's callbacks returned.
    pub fn check_callback(code: c_int, callback: &str) -> Outcome<()> {
        if code == 0 {
            return Ok(());
        }
        Err(error!(Other, "{callback} returned error code {code}").with_code(code).into())
    }
}

impl From<Error> for Failure {
    #[cold]
    #[inline(never)]
    fn from(error: Error) -> Self {
        Self::on(None, error)
    }
}
