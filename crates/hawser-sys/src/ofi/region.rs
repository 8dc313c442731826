//! Memory regions, on the terms that the provider has stated.

use std::hash::{BuildHasher, RandomState};
use std::ptr::null_mut;
use std::rc::Rc;
use std::{io, mem};

use super::ffi::*;
use super::{Domain, Endpoint, Handle};
use crate::gpu::Gpu;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Access {
    Messages,
    /// It is the target of this endpoint's reads.
    Reads,
    PeerReads,
}

pub struct Region {
    region: Handle<fid_mr>,
    /// Slingshot binds a region to an endpoint, which then cannot be closed.
    bound_to: Option<Rc<Endpoint>>,
    _domain: Rc<Domain>,
}

impl Region {
    /// # Safety
    /// The memory must stay valid for as long as operations name the region. It is `gpu`'s, if there is one.
    pub unsafe fn new(
        endpoint: &Rc<Endpoint>,
        memory: *mut [u8],
        gpu: Option<&Gpu>,
        access: Access,
    ) -> io::Result<Self> {
        let (domain, limits) = (&endpoint.domain, endpoint.domain.attributes());
        let (library, raw) = (domain.offering.library, domain.domain.0);
        let whole = libc::iovec { iov_base: memory.cast(), iov_len: memory.len() };
        // SAFETY: the attributes are plain data.
        let mut wanted: Roomy<fi_mr_attr> = unsafe { mem::zeroed() };
        (wanted.0.mr_iov, wanted.0.iov_count) = (&whole, 1);
        wanted.0.access = match access {
            Access::Messages => FI_SEND | FI_RECV,
            Access::Reads => FI_READ,
            Access::PeerReads => FI_REMOTE_READ,
        };
        // A key is all that guards the memory on a provider that anyone can connect to, so it must not be guessed.
        let unused_bits = 64 - 8 * limits.mr_key_size.clamp(1, 8);
        wanted.0.requested_key = RandomState::new().hash_one(()) >> 1 >> unused_bits;
        if let Some(gpu) = gpu {
            (wanted.0.iface, wanted.0.device) =
                (if gpu.is_cuda() { FI_HMEM_CUDA } else { FI_HMEM_ROCR }, gpu.ordinal());
        }
        // SAFETY: the domain is open, and the caller vouches for the memory.
        let region = Handle::open(library, |into| unsafe {
            ((*(*raw).mr).regattr)(raw, (&raw const wanted).cast(), 0, into)
        })?;
        let bound_to = (limits.mr_mode & FI_MR_ENDPOINT != 0).then(|| Rc::clone(endpoint));
        if bound_to.is_some() {
            library.check(region.bind(&endpoint.endpoint, 0))?;
            library.check(region.enable())?;
        }
        Ok(Self { region, bound_to, _domain: Rc::clone(domain) })
    }

    /// Whether it keeps its endpoint open. One that does not should outlive the operations that name it.
    pub fn is_bound(&self) -> bool {
        self.bound_to.is_some()
    }

    pub fn key(&self) -> u64 {
        // SAFETY: it is open.
        unsafe { (*self.region.0).key }
    }

    pub(super) fn descriptor(region: Option<&Self>) -> Opaque {
        // SAFETY: it is open.
        region.map_or(null_mut(), |region| unsafe { (*region.region.0).mem_desc })
    }
}
