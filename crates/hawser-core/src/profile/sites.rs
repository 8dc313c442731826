//! Call sites, and finding the one that a call comes from.
//!
//! Unwinding takes microseconds, so it is done once for each site. That shows how far above the entry point's own
//! variable the return address lies, and later calls read it from there. If it leads into our Fortran or C++
//! bindings, the same is done for their frames.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::ptr::from_ref;
use std::sync::atomic::Ordering::Relaxed;

use hawser_records::profile::{Object, Site};
use hawser_sys::callers::{self, word_above};
use hawser_sys::loader;
use rustc_hash::FxHashMap;

use super::call::{Call, Procedure};

const MAX_BINDING_FRAMES: usize = 4;
const NO_ADDRESS: usize = 0;

/// What a return address means.
#[derive(Clone, Copy)]
enum Meaning {
    Site(u32),
    /// It is in our bindings, whose own return address lies at this offset.
    Binding(usize),
}

pub(crate) struct Sites {
    /// Their `ns` are in ticks.
    pub all: Vec<Site>,
    pub objects: Vec<Object>,
    /// By the procedure's address, and the return address.
    meanings: FxHashMap<(usize, usize), Meaning>,
    own_code: Range<usize>,
    /// Beyond these, a procedure's new sites count as one, which has no place.
    most: usize,
}

fn key(procedure: &Procedure, address: usize) -> (usize, usize) {
    (from_ref(procedure).addr(), address)
}

fn is_binding(file: &Path) -> bool {
    let name = file.file_name().map_or(&[][..], OsStr::as_bytes);
    name.starts_with(b"libhawser-") || name.starts_with(b"libmpi_ilp64.")
}

fn whole_path(file: PathBuf) -> String {
    // The loader has no name for the program.
    let file = if file.as_os_str().is_empty() { std::env::current_exe() } else { std::path::absolute(file) };
    file.unwrap_or_default().to_string_lossy().into_owned()
}

/// The program's function that has made the call which this thread is in.
pub(crate) struct CallingFrame {
    /// Its file, and the address that the linker gave the call.
    pub place: (String, u64),
    /// What the loader has added to that file's addresses.
    pub load_bias: usize,
    /// Its canonical frame address.
    pub top: Option<usize>,
}

/// It always unwinds.
pub(crate) fn calling_frame() -> Option<CallingFrame> {
    let (anchor, own_code, mut found) = (0, loader::own_extent(), None::<CallingFrame>);
    callers::above(&anchor, &mut |caller| {
        if let Some(frame) = &mut found {
            // Only here does a frame end with its return address.
            let offset = caller.offset.filter(|_| cfg!(target_arch = "x86_64"));
            frame.top = offset.map(|offset| from_ref(&anchor).addr() + offset + size_of::<usize>());
            return false;
        }
        let address = caller.return_address.wrapping_sub(1);
        let object = loader::object_around(address)
            .filter(|(file, _)| !own_code.contains(&address) && !is_binding(file));
        found = object.map(|(file, linked)| CallingFrame {
            place: (whole_path(file), linked as u64),
            load_bias: address.wrapping_sub(linked),
            top: None,
        });
        true
    });
    found
}

impl Sites {
    pub fn new(most: usize) -> Self {
        let (all, objects, meanings) = Default::default();
        Self { all, objects, meanings, own_code: loader::own_extent(), most }
    }

    /// A site's procedure, its file, and the address that the linker gave it.
    pub fn describe(&self, site: u32) -> (String, Option<(String, u64)>) {
        let Site { call, at, .. } = &self.all[site as usize];
        (call.clone(), at.map(|(object, address)| (self.objects[object as usize].path.clone(), address)))
    }

    /// # Safety
    /// As for [`Call::end`].
    #[inline(always)]
    pub unsafe fn find(&mut self, call: &Call) -> u32 {
        let (anchor, mut offset) =
            (from_ref(&call.anchor).expose_provenance(), call.procedure.offset.load(Relaxed));
        for _ in 0..=MAX_BINDING_FRAMES {
            if offset == 0 {
                break;
            }
            // SAFETY: the offset was found above the same frames, which have fixed sizes.
            match self.meanings.get(&key(call.procedure, unsafe { word_above(anchor, offset) })) {
                Some(&Meaning::Site(site)) => return site,
                Some(&Meaning::Binding(next)) => offset = next,
                None => break,
            }
        }
        self.unwind(call)
    }

    #[cold]
    fn unwind(&mut self, call: &Call) -> u32 {
        let procedure = call.procedure;
        if self.all.len() >= self.most {
            return self.site(procedure, NO_ADDRESS);
        }
        let (mut found, mut binding) = (NO_ADDRESS, None);
        callers::above(&call.anchor, &mut |caller| {
            if self.own_code.contains(&caller.return_address) {
                return true;
            }
            let offset = caller.offset.unwrap_or(0);
            match binding {
                None => procedure.offset.store(offset, Relaxed),
                Some(address) => _ = self.meanings.insert(key(procedure, address), Meaning::Binding(offset)),
            }
            let is_ours =
                loader::object_around(caller.return_address).is_some_and(|(file, _)| is_binding(&file));
            binding = is_ours.then_some(caller.return_address);
            found = if is_ours { NO_ADDRESS } else { caller.return_address };
            is_ours
        });
        self.site(procedure, found)
    }

    fn site(&mut self, procedure: &Procedure, address: usize) -> u32 {
        if let Some(&Meaning::Site(site)) = self.meanings.get(&key(procedure, address)) {
            return site;
        }
        // A return address is just past its call.
        let place = address.checked_sub(1).and_then(loader::object_around);
        let at = place.map(|(file, linked)| (self.object(file), linked as u64));
        self.all.push(Site { call: procedure.name.into(), class: procedure.class, at, ..Site::default() });
        let site = self.all.len() as u32 - 1;
        self.meanings.insert(key(procedure, address), Meaning::Site(site));
        site
    }

    fn object(&mut self, file: PathBuf) -> u32 {
        let path = whole_path(file);
        self.objects.iter().position(|object| object.path == path).unwrap_or_else(|| {
            let (bytes, modified) =
                std::fs::metadata(&path).map_or((0, 0), |file| (file.size(), file.mtime()));
            self.objects.push(Object { path, bytes, modified });
            self.objects.len() - 1
        }) as u32
    }
}
