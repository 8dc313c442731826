//! Why a procedure failed, with what the error handler needs beyond the [`Error`] itself.

use std::ffi::c_int;

use hawser_core::CommId;
use hawser_proto::{Error, error};

/// One pointer wide, so that an `Outcome<()>` comes back in a register.
pub struct Failure(pub Box<Details>);

pub struct Details {
    pub error: Error,
    /// The code to return, when user code chose it.
    pub code: Option<c_int>,
    /// The communicator whose handler applies, when the procedure's arguments do not name it.
    pub comm: Option<CommId>,
}

pub type Outcome<T> = Result<T, Failure>;

impl Failure {
    #[cold]
    pub fn on(comm: Option<CommId>, error: Error) -> Self {
        Self(Box::new(Details { error, code: None, comm }))
    }

    /// Passes on what one of the user's callbacks returned.
    pub fn check_callback(code: c_int, callback: &str) -> Outcome<()> {
        if code == 0 {
            return Ok(());
        }
        let error = error!(Other, "{callback} returned error code {code}");
        Err(Self(Box::new(Details { error, code: Some(code), comm: None })))
    }
}

impl From<Error> for Failure {
    #[cold]
    #[inline(never)]
    fn from(error: Error) -> Self {
        Self::on(None, error)
    }
}
