//! Which libraries the process has loaded, and noticing a new one for the price of one load from memory.
//!
//! The dynamic loader appends each library to its `link_map` list. So an empty library of ours, loaded last, has a
//! successor exactly when another has been loaded since. The program's own last library would not do as the marker:
//! holding it open would defeat the program's `dlclose`.

use std::ffi::{CStr, CString, OsStr, c_int, c_void};
use std::ops::Range;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex, PoisonError};
use std::time::Duration;

const EMPTY_LIBRARY: &str = "libhawser-bookmark.so";
const LOADER_PATIENCE: Duration = Duration::from_millis(50);
/// The library of a dropped marker, for the next `renew` to close. The drop may happen under the engine's lock, and
/// the loader's lock must never be taken after that one.
static DROPPED: AtomicPtr<c_void> = AtomicPtr::new(std::ptr::null_mut());

static WORDS: [AtomicUsize; 2] = [AtomicUsize::new(0), AtomicUsize::new(1)];
/// Relaxed: it is set before the first marker is made, under the lock that guards markers.
static HAS_DETOUR: AtomicBool = AtomicBool::new(false);

/// Makes every later marker report an obstacle. So a fast path can be turned off at no cost while it is on.
pub fn order_detour() {
    HAS_DETOUR.store(true, Ordering::Relaxed);
}

/// The public start of `struct link_map`.
#[repr(C)]
struct LinkMap {
    _address_name_and_dynamic_section: [usize; 3],
    next: AtomicUsize,
}

/// Marks what was the end of the loader's list.
pub struct LoadMarker {
    successor: NonNull<AtomicUsize>,
    /// The same word, or one that is always set if there is a detour.
    obstacle: NonNull<AtomicUsize>,
    library: Option<NonNull<c_void>>,
    /// Where its replacement will be, once a thread of ours has got the loader's lock.
    awaited: Option<Arc<Mailbox>>,
}

/// Not a channel, whose first use on a thread takes the loader's lock.
type Mailbox = (Mutex<Option<LoadMarker>>, Condvar);

// SAFETY: any thread may read the word and close the library.
unsafe impl Send for LoadMarker {}

impl LoadMarker {
    /// A marker that is in no list, and always gives this answer.
    pub fn fixed(has_new_library: bool) -> Self {
        Self::on(&WORDS[usize::from(has_new_library)], None)
    }

    fn on(successor: &AtomicUsize, library: Option<NonNull<c_void>>) -> Self {
        let obstacle = if HAS_DETOUR.load(Ordering::Relaxed) { &WORDS[1] } else { successor };
        Self { successor: successor.into(), obstacle: obstacle.into(), library, awaited: None }
    }

    /// Whether there is a new library, or a detour has been ordered.
    #[inline(always)]
    pub fn has_obstacle(&self) -> bool {
        // SAFETY: as in `has_new_library`.
        unsafe { self.obstacle.as_ref() }.load(Ordering::Relaxed) != 0
    }

    #[inline(always)]
    pub fn has_new_library(&self) -> bool {
        // SAFETY: the word is static, or belongs to the library that this holds open.
        // Relaxed: whatever gave this thread a new library's memory has ordered its loading too.
        unsafe { self.successor.as_ref() }.load(Ordering::Relaxed) != 0
    }

    /// Moves to the end of the list. Until that is done, or if the empty library is missing, the result always reports
    /// a new library.
    pub fn renew(mut self) -> Self {
        let awaited = self.awaited.take();
        drop(self);
        if awaited.is_none() && crate::tasks::of_program().len() <= 1 {
            return Self::place();
        }
        // Another thread may hold the loader's lock for a constructor that waits for this one.
        let mailbox = awaited.unwrap_or_else(|| {
            let mailbox = Arc::<Mailbox>::default();
            let theirs = mailbox.clone();
            let started = crate::thread::spawn_small("hawser-loader", move || {
                let marker = Self::place();
                *theirs.0.lock().unwrap_or_else(PoisonError::into_inner) = Some(marker);
                theirs.1.notify_all();
            });
            // Without the thread, calls only take longer.
            drop(started);
            mailbox
        });
        let mut marker = Self::fixed(true);
        marker.awaited = Some(mailbox);
        marker.catch_up(LOADER_PATIENCE);
        marker
    }

    /// Finishes a move that had to wait for the loader, if it can within `patience`.
    pub fn catch_up(&mut self, patience: Duration) {
        let placed = self.awaited.as_deref().and_then(|(placed, changed)| {
            changed
                .wait_timeout_while(placed.lock().ok()?, patience, |placed| placed.is_none())
                .ok()?
                .0
                .take()
        });
        placed.into_iter().for_each(|placed| *self = placed);
    }

    fn place() -> Self {
        static PATH: LazyLock<Option<CString>> = LazyLock::new(find_empty_library);
        let place = || {
            let mut entry: *const LinkMap = std::ptr::null();
            // SAFETY: the library has no code, and that request stores a pointer to its entry.
            unsafe {
                let library = NonNull::new(libc::dlopen(PATH.as_ref()?.as_ptr(), libc::RTLD_LAZY))?;
                libc::dlinfo(library.as_ptr(), libc::RTLD_DI_LINKMAP, (&raw mut entry).cast());
                Some(Self::on(&entry.as_ref()?.next, Some(library)))
            }
        };
        if let Some(library) = NonNull::new(DROPPED.swap(std::ptr::null_mut(), Ordering::Acquire)) {
            // SAFETY: the only pointer to its entry went with its marker.
            unsafe { libc::dlclose(library.as_ptr()) };
        }
        place().unwrap_or(Self::fixed(true))
    }
}

impl Drop for LoadMarker {
    fn drop(&mut self) {
        if let Some(library) = self.library {
            DROPPED.store(library.as_ptr(), Ordering::Release);
        }
    }
}

/// It is in `lib/hawser`, and this code is there too, or in `lib`.
fn find_empty_library() -> Option<CString> {
    // SAFETY: zeroes are a valid `Dl_info`, and `dladdr` leaves a name there that lasts as long as this code.
    let own = unsafe {
        let mut found: libc::Dl_info = std::mem::zeroed();
        (libc::dladdr(find_empty_library as *const c_void, &mut found) != 0).then_some(())?;
        path_of(CStr::from_ptr(found.dli_fname)).canonicalize().ok()?
    };
    let folder = own.parent()?;
    let places = [folder.join(EMPTY_LIBRARY), folder.join("hawser").join(EMPTY_LIBRARY)];
    CString::new(places.into_iter().find(|place| place.exists())?.into_os_string().into_vec()).ok()
}

fn path_of(name: &CStr) -> &Path {
    Path::new(OsStr::from_bytes(name.to_bytes()))
}

/// Stops when `visit` returns false.
fn for_each_library<F: FnMut(&libc::dl_phdr_info) -> bool>(mut visit: F) {
    unsafe extern "C" fn relay<F: FnMut(&libc::dl_phdr_info) -> bool>(
        library: *mut libc::dl_phdr_info,
        _size: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes a valid description, and the closure from below.
        c_int::from(!unsafe { (*visit.cast::<F>())(&*library) })
    }
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(relay::<F>), (&raw mut visit).cast()) };
}

/// How many libraries have ever been loaded. It takes a lock of the loader's, but none that a constructor runs under.
pub fn loads() -> u64 {
    let mut loads = 0;
    for_each_library(|library| {
        loads = library.dlpi_adds;
        false
    });
    loads
}

/// Shows `look` the program or library that `address` is in, and its addresses.
fn look_around<T>(address: usize, look: impl Fn(&libc::dl_phdr_info, Range<usize>) -> T) -> Option<T> {
    let mut found = None;
    for_each_library(|library| {
        // SAFETY: the loader gives every library that many headers.
        let headers = unsafe { std::slice::from_raw_parts(library.dlpi_phdr, library.dlpi_phnum.into()) };
        let segments = headers.iter().filter(|header| header.p_type == libc::PT_LOAD);
        let ends = segments.flat_map(|header| [header.p_vaddr, header.p_vaddr + header.p_memsz]);
        let ends = ends.map(|end| library.dlpi_addr.wrapping_add(end) as usize);
        let extent = ends.clone().min().unwrap_or(0)..ends.max().unwrap_or(0);
        found = extent.contains(&address).then(|| look(library, extent));
        found.is_none()
    });
    found
}

fn extent_around(address: usize) -> Range<usize> {
    look_around(address, |_, extent| extent).unwrap_or(0..0)
}

/// The library that `address` is in, and the address that the linker gave it there. The program's name is empty.
pub fn object_around(address: usize) -> Option<(PathBuf, usize)> {
    look_around(address, |library, _| {
        // SAFETY: the loader gives every library a name, which may be empty.
        let path = path_of(unsafe { CStr::from_ptr(library.dlpi_name) });
        (path.into(), address.wrapping_sub(library.dlpi_addr as usize))
    })
}

/// Those of the file that has this code.
pub fn own_extent() -> Range<usize> {
    extent_around(own_extent as *const () as usize)
}

pub fn c_library_extent() -> Range<usize> {
    // SAFETY: it only returns the address of a constant. That of a function could be a tool's, or a stub's.
    extent_around(unsafe { libc::gnu_get_libc_version() }.addr())
}

/// The loaded libraries whose file names start with `stem`.
pub(crate) fn libraries_named(stem: &str) -> Vec<PathBuf> {
    let mut found = Vec::new();
    for_each_library(|library| {
        // SAFETY: the loader gives every library a name, which may be empty.
        let path = path_of(unsafe { CStr::from_ptr(library.dlpi_name) });
        if path.file_name().is_some_and(|name| name.as_bytes().starts_with(stem.as_bytes())) {
            found.push(path.into());
        }
        true
    });
    found
}
