//! `MPI_Status`, in whichever layout the ABI gives it.

use std::ffi::c_int;

use hawser_core::{Completion, Source, Status};

use crate::abi::{Abi, StatusLayout};
use crate::failure::{Failure, Outcome};

/// What a status holds, with the ABI's own constants in it. The layout is Open MPI's.
///
/// Packed because Fortran and the standard ABI see only ints, and align a status as they would one of them.
#[derive(Clone, Copy)]
#[repr(C, packed(4))]
pub struct Fields {
    pub source: c_int,
    pub tag: c_int,
    pub error: c_int,
    pub cancelled: c_int,
    pub bytes: usize,
}

#[repr(transparent)]
pub struct CStatus<A: Abi>(A::Status);

/// A status argument, unless it is `MPI_STATUS_IGNORE`.
pub type Wanted<'a, A> = Option<&'a mut CStatus<A>>;

impl<A: Abi> CStatus<A> {
    /// # Safety
    /// `address` is `MPI_STATUS_IGNORE` or a status.
    #[inline(always)]
    pub unsafe fn wanted<'a>(address: *mut Self) -> Wanted<'a, A> {
        // SAFETY: the caller's promise.
        if address.addr() == A::STATUS_IGNORE { None } else { unsafe { address.as_mut() } }
    }

    /// Empty for `MPI_STATUSES_IGNORE`.
    ///
    /// # Safety
    /// `address` is `MPI_STATUSES_IGNORE` or `length` statuses.
    #[inline(always)]
    pub unsafe fn wanted_array<'a>(address: *mut Self, length: usize) -> &'a mut [Self] {
        // SAFETY: the caller's promise.
        unsafe { Self::wanted(address).map_or(&mut [], |_| std::slice::from_raw_parts_mut(address, length)) }
    }

    #[inline(always)]
    pub fn fields(&self) -> Fields {
        self.0.load()
    }

    #[inline(always)]
    pub fn change(&mut self, change: impl FnOnce(&mut Fields)) {
        let mut fields = self.fields();
        change(&mut fields);
        self.0.store(fields);
    }
}

/// `MPI_ERROR` is left alone, except in the empty status (MPI 5.0, sections 3.2.5 and 3.7.3).
#[inline(always)]
pub fn report<A: Abi>(wanted: Wanted<A>, status: Status) {
    let Some(wanted) = wanted else { return };
    wanted.change(|fields| {
        fields.source = match status.source {
            Source::Rank(rank) => rank,
            Source::Null => A::PROC_NULL,
            Source::Any => {
                fields.error = A::SUCCESS;
                A::ANY_SOURCE
            }
        };
        fields.tag = status.tag.unwrap_or(A::ANY_TAG);
        fields.cancelled = status.cancelled.into();
        fields.bytes = status.bytes;
    });
}

/// The end of a call that completes one operation. The status is reported even if that failed.
#[inline(always)]
pub fn conclude<A: Abi>(wanted: Wanted<A>, completion: Completion) -> Outcome<()> {
    report(wanted, completion.status);
    completion.error.map_or(Ok(()), |error| Err(Failure::on(Some(completion.comm), error)))
}
