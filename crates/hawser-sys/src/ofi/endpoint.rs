//! An endpoint, with a completion queue and an address vector of its own: EFA lets no two endpoints share a vector.

use std::cell::Cell;
use std::ptr::null_mut;
use std::rc::Rc;
use std::{io, mem};

use super::ffi::*;
use super::{Domain, Handle, Library, Region};

const POLLED_AT_ONCE: usize = 16;
/// `FI_NAME_MAX` is 64, but addresses that are strings can be longer.
const NAME_BYTES: usize = 256;
const ANY_SOURCE: u64 = u64::MAX;

/// Names an operation. Its start belongs to the provider until the operation completes, and it must not move meanwhile.
#[repr(C)]
pub struct Context {
    scratch: std::cell::UnsafeCell<fi_context2>,
    id: u64,
}

impl Context {
    pub fn new(id: u64) -> Box<Self> {
        Box::new(Self { scratch: fi_context2 { internal: [0; 8] }.into(), id })
    }

    fn raw(&self) -> Opaque {
        std::ptr::from_ref(self).cast_mut().cast()
    }
}

pub struct Completion {
    /// That of its [`Context`].
    pub id: u64,
    /// For a receive, the message's length.
    pub outcome: io::Result<usize>,
}

/// Closing it discards its operations. Their buffers and contexts are then free.
pub struct Endpoint {
    pub(super) endpoint: Handle<fid_ep>,
    completions: Handle<fid_cq>,
    /// EFA aborts the process at a failure of its own traffic, unless it has this to report to.
    errors: Option<Handle<fid_eq>>,
    /// It wraps, and then the errors are discarded.
    polls: Cell<u8>,
    addresses: Handle<fid_av>,
    pub(super) domain: Rc<Domain>,
    name: Vec<u8>,
}

impl Endpoint {
    pub fn open(domain: &Rc<Domain>, most_completions: usize) -> io::Result<Self> {
        let (library, info, raw) = (domain.offering.library, domain.offering.info, domain.domain.0);
        // SAFETY: the domain is open, the attributes are plain data, and the name has the room that is stated.
        unsafe {
            let ops = &*(*raw).ops;
            let mut vector = fi_av_attr { kind: domain.attributes().av_type, ..mem::zeroed() };
            let addresses = Handle::open(library, |into| (ops.av_open)(raw, &mut vector, into, null_mut()))?;
            let mut queue = fi_cq_attr { size: most_completions, format: FI_CQ_FORMAT_MSG, ..mem::zeroed() };
            let completions = Handle::open(library, |into| (ops.cq_open)(raw, &mut queue, into, null_mut()))?;
            let (fabric, mut events) = (domain.fabric.0, mem::zeroed());
            let open_events = |into| ((*(*fabric).ops).eq_open)(fabric, &mut events, into, null_mut());
            let errors = domain.offering.is_efa().then(|| Handle::open(library, open_events)).transpose()?;
            let endpoint = Handle::open(library, |into| (ops.endpoint)(raw, info, into, null_mut()))?;
            errors.iter().try_for_each(|errors| library.check(endpoint.bind(errors, 0)))?;
            library.check(endpoint.bind(&addresses, 0))?;
            library.check(endpoint.bind(&completions, FI_SEND | FI_RECV))?;
            library.check(endpoint.enable())?;
            let (mut name, mut length) = ([0; NAME_BYTES], NAME_BYTES);
            library.check(((*(*endpoint.0).cm).getname)(endpoint.0, name.as_mut_ptr(), &mut length))?;
            Ok(Self {
                endpoint,
                completions,
                errors,
                polls: Cell::new(0),
                addresses,
                domain: Rc::clone(domain),
                name: name[..length].into(),
            })
        }
    }

    fn library(&self) -> &'static Library {
        self.domain.offering.library
    }

    /// What a peer gives to [`Self::insert`].
    pub fn name(&self) -> &[u8] {
        &self.name
    }

    /// Returns the address by which this endpoint knows the one of that name.
    pub fn insert(&self, name: &[u8]) -> io::Result<u64> {
        // The provider decides how much of it to read.
        let (mut padded, mut address) = ([0; NAME_BYTES + 1], 0);
        padded.iter_mut().zip(name).take(NAME_BYTES).for_each(|(byte, given)| *byte = *given);
        let vector = self.addresses.0;
        // SAFETY: the vector is open, and no name is longer.
        let inserted =
            unsafe { ((*(*vector).ops).insert)(vector, padded.as_ptr(), 1, &mut address, 0, null_mut()) };
        self.library().check(inserted)?;
        if inserted == 1 { Ok(address) } else { Err(io::Error::other("libfabric refuses its address")) }
    }

    /// False if the provider has no room now, or is still connecting.
    fn posted(&self, status: isize) -> io::Result<bool> {
        if status == -FI_EAGAIN { Ok(false) } else { self.library().check(status as i32).and(Ok(true)) }
    }

    /// For a message of at most [`Terms::inject_bytes`](super::Terms). It is copied, and has no completion.
    pub fn inject(&self, message: &[u8], to: u64) -> io::Result<bool> {
        let raw = self.endpoint.0;
        // SAFETY: the message is read only during the call.
        self.posted(unsafe { ((*(*raw).msg).inject)(raw, message.as_ptr(), message.len(), to) })
    }

    /// # Safety
    /// The buffer, its region and the context must stay as they are until the operation completes or this is closed.
    pub unsafe fn send(
        &self,
        buffer: *mut [u8],
        region: Option<&Region>,
        to: u64,
        context: &Context,
    ) -> io::Result<bool> {
        let (raw, region) = (self.endpoint.0, Region::descriptor(region));
        // SAFETY: as the caller promises.
        self.posted(unsafe {
            ((*(*raw).msg).send)(raw, buffer.cast(), buffer.len(), region, to, context.raw())
        })
    }

    /// # Safety
    /// As for [`Self::send`].
    pub unsafe fn receive(
        &self,
        buffer: *mut [u8],
        region: Option<&Region>,
        context: &Context,
    ) -> io::Result<bool> {
        let (raw, region) = (self.endpoint.0, Region::descriptor(region));
        // SAFETY: as the caller promises.
        self.posted(unsafe {
            ((*(*raw).msg).recv)(raw, buffer.cast(), buffer.len(), region, ANY_SOURCE, context.raw())
        })
    }

    /// # Safety
    /// As for [`Self::send`].
    pub unsafe fn read(
        &self,
        buffer: *mut [u8],
        region: Option<&Region>,
        (from, address, key): (u64, u64, u64),
        context: &Context,
    ) -> io::Result<bool> {
        let (raw, region) = (self.endpoint.0, Region::descriptor(region));
        // SAFETY: as the caller promises.
        self.posted(unsafe {
            ((*(*raw).rma).read)(raw, buffer.cast(), buffer.len(), region, from, address, key, context.raw())
        })
    }

    /// They name no peer. A path that one has harmed stalls, and is replaced.
    #[cold]
    fn discard_errors(queue: &Handle<fid_eq>) {
        let next = || {
            // SAFETY: the queue is open, and the entry is plain data with room for all that is written.
            unsafe {
                let mut entry: Roomy<fi_eq_err_entry> = mem::zeroed();
                ((*(*queue.0).ops).readerr)(queue.0, (&raw mut entry).cast(), 0)
            }
        };
        while next() > 0 {}
    }

    /// Lets the provider make progress, and appends some of what has completed.
    #[inline]
    pub fn poll(&self, into: &mut Vec<Completion>) {
        if let Some(errors) = &self.errors
            && self.polls.replace(self.polls.get().wrapping_add(1)) == 0
        {
            Self::discard_errors(errors);
        }
        let queue = self.completions.0;
        // SAFETY: the calls fill as many entries as they return. A context is null, as after an injection that has
        // failed, or is one that its owner has kept.
        unsafe {
            let id_of = |context: Opaque| (!context.is_null()).then(|| (*context.cast::<Context>()).id);
            let mut entries = [const { mem::MaybeUninit::<fi_cq_msg_entry>::uninit() }; POLLED_AT_ONCE];
            let found = ((*(*queue).ops).read)(queue, entries.as_mut_ptr().cast(), POLLED_AT_ONCE);
            for entry in entries[..found.max(0) as usize].assume_init_ref() {
                into.extend(id_of(entry.op_context).map(|id| Completion { id, outcome: Ok(entry.len) }));
            }
            if found == -FI_EAVAIL {
                let mut entry: Roomy<fi_cq_err_entry> = mem::zeroed();
                if ((*(*queue).ops).readerr)(queue, (&raw mut entry).cast(), 0) > 0 {
                    let outcome = Err(self.library().error(entry.0.err.abs()));
                    into.extend(id_of(entry.0.op_context).map(|id| Completion { id, outcome }));
                }
            }
        }
    }
}
