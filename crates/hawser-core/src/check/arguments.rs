//! A call's arguments, as the entry points of every ABI show them to the checker. None has been validated.

use std::ffi::c_void;

use hawser_data::{Datatype, Signature, UserBuf};

use crate::{CommId, Engine, MessageId, OpId, RequestId, Source, Status, TypeId, WinId};

/// What a procedure does, as far as the checker cares.
#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// It sends, receives, or both.
    Message,
    /// A matched probe.
    Claim,
    Start,
    Wait,
    Test,
    /// `MPI_Request_get_status` and its like.
    Peek,
    Free,
    Cancel,
    Collective(Flow),
    Put,
    Get,
    Accumulate,
    Synchronise(Synchronisation),
    Finalize,
    Other,
}

impl Role {
    pub fn takes_requests(self) -> bool {
        matches!(self, Self::Start | Self::Wait | Self::Test | Self::Peek | Self::Free | Self::Cancel)
    }
}

/// Who sends to whom in a collective.
#[derive(Clone, Copy, PartialEq)]
pub enum Flow {
    /// Its data, if it has any, is not looked at.
    Bare,
    Broadcast,
    Gather,
    Scatter,
    Allgather,
    Alltoall,
    Reduce,
    Allreduce,
    Exscan,
    ReduceScatter,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Synchronisation {
    Fence,
    Lock,
    /// Of one rank or of all, here and below.
    Unlock,
    Flush,
    FlushLocal,
    Start,
    Complete,
    EndExposure,
    Free,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Manner {
    Blocking,
    Nonblocking,
    Persistent,
}

/// An argument with an element for each rank.
#[derive(Clone, Copy)]
pub struct List<T> {
    pub start: *const c_void,
    pub element: unsafe fn(*const c_void, usize) -> T,
}

impl<T> List<T> {
    fn get(&self, index: usize) -> Option<T> {
        // SAFETY: see `Arguments`; the checker asks only for the elements that are significant.
        (!self.start.is_null()).then(|| unsafe { (self.element)(self.start, index) })
    }
}

/// A buffer, with the arguments that describe it.
#[derive(Clone, Copy, Default)]
pub struct Side {
    /// `None` for `MPI_IN_PLACE`, and if the call has no such buffer.
    pub address: Option<*mut c_void>,
    pub count: i64,
    pub datatype: Option<TypeId>,
    pub counts: Option<List<i64>>,
    pub displacements: Option<List<i64>>,
    pub datatypes: Option<List<Option<TypeId>>>,
}

/// A count of a datatype at an address.
#[derive(Clone)]
pub(super) struct Data {
    pub address: *mut u8,
    pub datatype: Datatype,
    pub buffer: UserBuf,
}

// SAFETY: the address is only compared, and the buffer is `Send`.
unsafe impl Send for Data {}

impl Data {
    fn new(address: *mut c_void, count: i64, datatype: &Datatype) -> Option<Self> {
        // SAFETY: see `Arguments`. The checker lets go of a buffer when the standard has MPI do so.
        let buffer = unsafe { UserBuf::new(address.cast(), count.try_into().ok()?, datatype) }.ok()?;
        Some(Self { address: address.cast(), datatype: datatype.clone(), buffer })
    }

    /// `None` if it is a null pointer's, which the call itself refuses.
    fn in_memory(self) -> Option<Self> {
        const PAGE_BYTES: usize = 4096;
        let start = self.address.addr().wrapping_add_signed(self.datatype.true_lower_bound());
        (self.buffer.is_empty() || start >= PAGE_BYTES)
            .then(|| Self { buffer: self.buffer.located(), ..self })
    }

    pub fn signature(&self) -> Signature {
        self.datatype.signature(self.buffer.len())
    }
}

/// Each gives `None` for arguments that the call will refuse.
impl Side {
    pub(super) fn items(&self, engine: &Engine, count: i64) -> Option<Data> {
        // MPICH lets an empty message have no datatype.
        let datatype = self.datatype.or((count == 0).then_some(TypeId::of(hawser_data::Primitive::Byte)))?;
        Data::new(self.address?, count, engine.types.committed(datatype).ok()?)?.in_memory()
    }

    pub(super) fn data(&self, engine: &Engine) -> Option<Data> {
        self.items(engine, self.count)
    }

    /// The target's side of an access. Its address is an offset in the window, and is never read.
    pub(super) fn at_offset(&self, engine: &Engine, offset: usize) -> Option<Data> {
        let datatype = engine.types.committed(self.datatype?).ok()?;
        Data::new(std::ptr::without_provenance_mut(offset), self.count, datatype)
    }

    pub(super) fn count_of(&self, rank: usize) -> Option<i64> {
        self.counts.map_or(Some(self.count), |counts| counts.get(rank))
    }

    /// One rank's block, where the call has lists of counts and displacements.
    pub(super) fn block(&self, engine: &Engine, rank: usize) -> Option<Data> {
        let (count, place) = (self.count_of(rank)?, self.displacements?.get(rank)? as isize);
        let (datatype, unit) = match self.datatypes {
            _ if count == 0 => return Side { datatype: None, ..*self }.items(engine, 0),
            Some(list) => (engine.types.committed(list.get(rank)??).ok()?, 1),
            None => engine.types.committed(self.datatype?).ok().map(|each| (each, each.extent()))?,
        };
        Data::new(self.address?.wrapping_byte_offset(place.wrapping_mul(unit)), count, datatype)?.in_memory()
    }
}

/// A kind of object, and its id.
pub type Object = (&'static str, u32);

/// Its addresses and lists are what the standard requires of the program for this call.
pub struct Arguments {
    pub role: Role,
    pub manner: Manner,
    pub comm: Option<CommId>,
    pub window: Option<WinId>,
    /// In a one-sided call these two are the origin's buffer and the result's.
    pub send: Side,
    pub receive: Side,
    pub target: Side,
    pub displacement: isize,
    /// A destination or a target. It is negative for `MPI_PROC_NULL`.
    pub rank: Option<i32>,
    pub send_tag: i32,
    pub source: Option<Source>,
    pub receive_tag: Option<i32>,
    pub root: Option<i32>,
    pub op: Option<OpId>,
    /// The message received replaces the one sent.
    pub replaces: bool,
    pub is_exclusive: bool,
    /// `MPI_MODE_NOPRECEDE`.
    pub denies_accesses: bool,
    pub message: Option<MessageId>,
    pub requests: Vec<Option<RequestId>>,
    pub freed: Option<Object>,
    /// The buffers of its requests may be copies of array sections, which the call itself fills or frees.
    pub is_staged: bool,
}

impl Arguments {
    #[inline(never)]
    pub fn new(role: Role, manner: Manner) -> Self {
        let (comm, window, send, receive, target, displacement, rank, send_tag, source, receive_tag) =
            Default::default();
        let (root, op, replaces, is_exclusive, denies_accesses, message, requests, freed, is_staged) =
            Default::default();
        Self {
            role,
            manner,
            comm,
            window,
            send,
            receive,
            target,
            displacement,
            rank,
            send_tag,
            source,
            receive_tag,
            root,
            op,
            replaces,
            is_exclusive,
            denies_accesses,
            message,
            requests,
            freed,
            is_staged,
        }
    }
}

/// What a call that has succeeded has given the program.
#[derive(Default)]
pub struct Results {
    /// False for a test or a probe that has found nothing.
    pub flag: bool,
    /// What has ended, with its index among the requests. A blocking receive or a probe has the index 0.
    pub statuses: Vec<(usize, Status)>,
    pub request: Option<RequestId>,
    pub message: Option<MessageId>,
    pub made: Option<Object>,
}
