//! Sends, receives and probes.

use std::ffi::CStr;
use std::ptr::NonNull;

use hawser_core::{Completion, Mode, More, Pattern, RequestId, Source, Subject};

use crate::comm::rank_number;
use crate::job::{try_fast, with_engine};
use crate::plain::{count_in, dense, lend, packed_bytes, zeroed};
use crate::request::Lent;
use crate::{Comm, Plain, Request, Result, Scope};

/// In place of a rank to receive from.
pub const ANY_SOURCE: Option<usize> = None;
/// In place of a tag to receive.
pub const ANY_TAG: Option<i32> = None;

/// What a receive or a probe has found.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Status {
    /// The rank that sent it.
    pub source: usize,
    /// The tag that it was sent with.
    pub tag: i32,
    /// How many items it has.
    pub count: usize,
}

impl Status {
    #[inline(always)]
    fn of<T: Plain>(status: hawser_core::Status) -> Result<Self> {
        let (Source::Rank(source), Some(tag)) = (status.source, status.tag) else {
            unreachable!("a message has a source and a tag")
        };
        Ok(Self { source: source as usize, tag, count: count_in::<T>(status.bytes)? })
    }

    #[inline(always)]
    fn after<T: Plain>(Completion { status, error, .. }: Completion) -> Result<Self> {
        error.map_or_else(|| Self::of::<T>(status), Err)
    }
}

/// # Messages
///
/// Tags run from 0 to `i32::MAX`. A receive takes a rank or [`ANY_SOURCE`], and a tag or [`ANY_TAG`]. Its buffer
/// may be longer than the message; one that is too short gives [`Truncate`](crate::ErrorClass::Truncate).
///
/// ```
/// use hawser_mpi::{ANY_SOURCE, ANY_TAG};
///
/// # hawser_mpi::run(|world| {
/// world.send(&[1.5, 2.5], world.rank(), 7)?;
/// let (values, status) = world.receive_vec::<f64>(ANY_SOURCE, ANY_TAG)?;
/// assert_eq!((values, status.source, status.tag), (vec![1.5, 2.5], world.rank(), 7));
/// # hawser_mpi::Result::Ok(()) }).unwrap();
/// ```
impl Comm<'_> {
    #[inline(always)]
    fn pattern(&self, from: impl Into<Option<usize>>, tag: impl Into<Option<i32>>) -> Result<Pattern> {
        let source = from.into().map_or(Ok(Source::Any), |rank| rank_number(rank).map(Source::Rank))?;
        Ok(Pattern { comm: self.id, source, tag: tag.into() })
    }

    /// Returns once `data` may be changed. For a long message that is when it has been received.
    #[inline]
    pub fn send<T: Plain>(&self, data: &[T], to: usize, tag: i32) -> Result<()> {
        match self.try_send(c"MPI_Send", data, to, tag, More::No) {
            Some(()) => Ok(()),
            None => self.send_as(c"MPI_Send", Mode::Standard, data, to, tag),
        }
    }

    #[inline(always)]
    fn try_send<T: Plain>(
        &self,
        name: &'static CStr,
        data: &[T],
        to: usize,
        tag: i32,
        more: More,
    ) -> Option<()> {
        try_fast(name, |engine| {
            // SAFETY: the data is copied during the call.
            let data = unsafe { dense(data) }?.buffer();
            engine.p2p().try_send(self.id, to.try_into().ok()?, tag, &data, more).then_some(())
        })
    }

    /// Returns once a receive has matched the message.
    pub fn send_synchronously<T: Plain>(&self, data: &[T], to: usize, tag: i32) -> Result<()> {
        self.send_as(c"MPI_Ssend", Mode::Synchronous, data, to, tag)
    }

    #[inline(always)]
    fn send_as<T: Plain>(
        &self,
        name: &'static CStr,
        mode: Mode,
        data: &[T],
        to: usize,
        tag: i32,
    ) -> Result<()> {
        with_engine(name, |mpi| {
            // SAFETY: the call blocks.
            let data = unsafe { lend(mpi, data) }?;
            mpi.send(self.id, Some(rank_number(to)?), tag, data, mode)
        })
    }

    /// Waits for a message, and puts it at the start of `into`.
    #[inline]
    pub fn receive<T: Plain>(
        &self,
        into: &mut [T],
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<Status> {
        let pattern = self.pattern(from, tag)?;
        // SAFETY: the call blocks.
        if let Some(items) = unsafe { dense(&mut *into) }
            && let Some(status) = try_fast(c"MPI_Recv", |engine| engine.try_receive(pattern, &items.buffer()))
        {
            return Status::of::<T>(status);
        }
        with_engine(c"MPI_Recv", |mpi| {
            // SAFETY: the call blocks.
            let into = unsafe { lend(mpi, into) }?;
            Status::after::<T>(mpi.receive(pattern, into)?)
        })
    }

    /// Waits for a message of any length.
    pub fn receive_vec<T: Plain>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<(Vec<T>, Status)> {
        let pattern = self.pattern(from, tag)?;
        with_engine(c"MPI_Recv", |mpi| {
            let (message, found) =
                mpi.wait_on(Subject::Probe(pattern), |mpi| mpi.p2p().claim_message(pattern))?;
            let mut items = vec![zeroed(); found.bytes.div_ceil(packed_bytes::<T>())];
            // SAFETY: the receive is waited for below.
            let into = unsafe { lend(mpi, &mut items[..]) }?;
            let request = mpi.p2p().start_matched_receive(message, into)?;
            Status::after::<T>(mpi.wait(request)?).map(|status| (items, status))
        })
    }

    /// Sends and receives at once, so that ranks which all do so cannot block each other. Both use `tag`.
    #[inline]
    pub fn send_receive<T: Plain>(
        &self,
        data: &[T],
        to: usize,
        into: &mut [T],
        from: impl Into<Option<usize>>,
        tag: i32,
    ) -> Result<Status> {
        let (to, pattern) = (rank_number(to)?, self.pattern(from, tag)?);
        with_engine(c"MPI_Sendrecv", |mpi| {
            // SAFETY: the call blocks.
            let (data, into) = unsafe { (lend(mpi, data)?, lend(mpi, into)?) };
            Status::after::<T>(mpi.send_receive(Some(to), tag, data, pattern, Some(into))?)
        })
    }

    /// Waits for a message, and leaves it to be received. It is counted in items of `T`.
    pub fn probe<T: Plain>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<Status> {
        let pattern = self.pattern(from, tag)?;
        with_engine(c"MPI_Probe", |mpi| Status::of::<T>(mpi.probe(pattern)?))
    }

    /// The same, without waiting.
    pub fn try_probe<T: Plain>(
        &self,
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<Option<Status>> {
        let pattern = self.pattern(from, tag)?;
        with_engine(c"MPI_Iprobe", |mpi| {
            mpi.test_for(|mpi| mpi.p2p().peek_message(pattern))?.map(Status::of::<T>).transpose()
        })
    }

    /// Starts a [`Self::send`].
    #[inline]
    pub fn start_send<'scope, T: Plain>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        data: &'scope [T],
        to: usize,
        tag: i32,
    ) -> Result<Request<'scope>> {
        let id = match self.try_send(c"MPI_Isend", data, to, tag, More::Yes) {
            Some(()) => RequestId::COMPLETED,
            None => with_engine(c"MPI_Isend", |mpi| {
                // SAFETY: it is borrowed for the scope, which waits for the request.
                let data = unsafe { lend(mpi, data) }?;
                mpi.p2p().start_send(self.id, Some(rank_number(to)?), tag, data, Mode::Standard)
            })?,
        };
        Ok(scope.adopt(id, Lent::NOTHING, |_, _| Ok(())))
    }

    /// Starts a [`Self::receive`]. The request gives back all of `into`.
    #[inline]
    pub fn start_receive<'scope, T: Plain>(
        &'scope self,
        scope: &'scope Scope<'scope, '_>,
        into: &'scope mut [T],
        from: impl Into<Option<usize>>,
        tag: impl Into<Option<i32>>,
    ) -> Result<Request<'scope, (&'scope mut [T], Status)>> {
        let (into, pattern) = (NonNull::from(into), self.pattern(from, tag)?);
        // SAFETY: it is borrowed for the scope, which waits for the request.
        let items = unsafe { dense(into) };
        let id =
            match try_fast(c"MPI_Irecv", |engine| engine.p2p().try_start_receive(pattern, items?.buffer())) {
                Some(id) => id,
                None => with_engine(c"MPI_Irecv", |mpi| {
                    // SAFETY: as above.
                    let buffer = unsafe { lend(mpi, into) }?;
                    mpi.p2p().start_receive(pattern, buffer)
                })?,
            };
        Ok(scope.adopt(id, Lent::of(into), |lent, status| {
            // SAFETY: this is `into`, and the receive is done.
            Ok((unsafe { lent.take_back() }, Status::of::<T>(status)?))
        }))
    }
}
