//! The few calls of libpmix that a rank needs, loaded only in a process that a PMIx launcher has started.

use std::ffi::{CStr, CString, OsStr, c_char, c_int, c_void};
use std::io;
use std::ptr::{null, null_mut};

use libloading::Library;

use crate::thread::run_aside;

const WHOLE_JOB: u32 = u32::MAX - 1;
const SCOPE_GLOBAL: u8 = 3;
const BOOL: u16 = 1;
const STRING: u16 = 3;
const INT: u16 = 6;
const UINT32: u16 = 14;
const BYTE_OBJECT: u16 = 27;

#[repr(C)]
#[derive(Clone, Copy)]
struct Proc {
    namespace: [c_char; 256],
    rank: u32,
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Bytes(*mut u8, usize);

#[repr(C)]
union Data {
    flag: bool,
    integer: c_int,
    number: u32,
    text: *mut c_char,
    bytes: Bytes,
    room: [usize; 3],
}

#[repr(C)]
struct Value {
    kind: u16,
    data: Data,
}

#[repr(C)]
struct Info {
    key: [u8; 512],
    flags: u32,
    value: Value,
}

impl Info {
    fn new(name: &[u8], kind: u16, set: impl FnOnce(&mut Data)) -> Info {
        let mut info = Info { key: [0; 512], flags: 0, value: Value { kind, data: Data { room: [0; 3] } } };
        info.key[..name.len()].copy_from_slice(name);
        set(&mut info.value.data);
        info
    }
}

type Status = c_int;

pub struct Pmix {
    me: Proc,
    put: unsafe extern "C" fn(u8, *const c_char, *mut Value) -> Status,
    commit: unsafe extern "C" fn() -> Status,
    fence: unsafe extern "C" fn(*const Proc, usize, *const Info, usize) -> Status,
    get: unsafe extern "C" fn(*const Proc, *const c_char, *const Info, usize, *mut *mut Value) -> Status,
    resolve_nodes: unsafe extern "C" fn(*const c_char, *mut *mut c_char) -> Status,
    resolve_peers: unsafe extern "C" fn(*const c_char, *const c_char, *mut *mut Proc, *mut usize) -> Status,
    abort: unsafe extern "C" fn(c_int, *const c_char, *const Proc, usize) -> Status,
    finalize: unsafe extern "C" fn(*const Info, usize) -> Status,
    error_string: unsafe extern "C" fn(Status) -> *const c_char,
}

impl Pmix {
    pub fn connect(file: &OsStr) -> io::Result<Pmix> {
        // SAFETY: the PMIx standard fixes these signatures, and the library is never closed.
        unsafe {
            let load = || {
                let library = Box::leak(Box::new(Library::new(file)?));
                let init: unsafe extern "C" fn(*mut Proc, *const Info, usize) -> Status =
                    *library.get(b"PMIx_Init")?;
                let pmix = Pmix {
                    me: Proc { namespace: [0; 256], rank: 0 },
                    put: *library.get(b"PMIx_Put")?,
                    commit: *library.get(b"PMIx_Commit")?,
                    fence: *library.get(b"PMIx_Fence")?,
                    get: *library.get(b"PMIx_Get")?,
                    resolve_nodes: *library.get(b"PMIx_Resolve_nodes")?,
                    resolve_peers: *library.get(b"PMIx_Resolve_peers")?,
                    abort: *library.get(b"PMIx_Abort")?,
                    finalize: *library.get(b"PMIx_Finalize")?,
                    error_string: *library.get(b"PMIx_Error_string")?,
                };
                Ok::<_, libloading::Error>((init, pmix))
            };
            let (init, mut pmix) = load().map_err(io::Error::other)?;
            // It starts a thread.
            run_aside("hawser-pmix", move || {
                let status = init(&mut pmix.me, null(), 0);
                pmix.check("PMIx_Init", status).map(|()| pmix)
            })?
        }
    }

    pub fn rank(&self) -> u32 {
        self.me.rank
    }

    /// What the launcher knows of a rank, or of the job.
    pub fn number(&self, rank: Option<u32>, key: &CStr) -> io::Result<u32> {
        // SAFETY: the kind says which member is set.
        self.read(rank.unwrap_or(WHOLE_JOB), key, UINT32, None, |data| unsafe { data.number })
    }

    /// What the launcher has said of the job at its start, if anything. The server is not asked.
    pub fn text(&self, key: &CStr) -> Option<String> {
        let optional = Info::new(b"pmix.optional", BOOL, |data| data.flag = true);
        // SAFETY: the kind says which member is set: null, or a string that is the caller's to free.
        let copy = |data: &Data| unsafe {
            let copy = (!data.text.is_null()).then(|| CStr::from_ptr(data.text).to_string_lossy().into());
            libc::free(data.text.cast());
            copy
        };
        self.read(WHOLE_JOB, key, STRING, Some(optional), copy).ok()?
    }

    /// The job's ranks, node by node. This takes a call for each node.
    pub fn nodes(&self) -> io::Result<Vec<Vec<u32>>> {
        let (job, mut list) = (self.me.namespace.as_ptr(), null_mut());
        // SAFETY: on success each call gives null or memory from `malloc` that is the caller's.
        unsafe {
            self.check("PMIx_Resolve_nodes", (self.resolve_nodes)(job, &mut list))?;
            let names = if list.is_null() { Vec::new() } else { CStr::from_ptr(list).to_bytes().to_vec() };
            libc::free(list.cast());
            let ranks_on = |name: &[u8]| {
                let (name, mut procs, mut count) = (CString::new(name)?, null_mut(), 0);
                self.check(
                    "PMIx_Resolve_peers",
                    (self.resolve_peers)(name.as_ptr(), job, &mut procs, &mut count),
                )?;
                let ranks = (0..count).map(|index| (*procs.add(index)).rank).collect();
                libc::free(procs.cast());
                Ok(ranks)
            };
            names.split(|byte| *byte == b',').map(ranks_on).collect()
        }
    }

    /// Waits for `rank` to publish `key`, for at most `seconds` if that is given.
    pub fn bytes(&self, rank: u32, key: &CStr, seconds: Option<i32>) -> io::Result<Vec<u8>> {
        let timeout = seconds.map(|seconds| Info::new(b"pmix.timeout", INT, |data| data.integer = seconds));
        // SAFETY: the kind says which member is set, and its memory is the caller's to free.
        self.read(rank, key, BYTE_OBJECT, timeout, |data| unsafe {
            let Bytes(start, length) = data.bytes;
            let copy = std::slice::from_raw_parts(start, length).to_vec();
            libc::free(start.cast());
            copy
        })
    }

    fn read<T>(
        &self,
        rank: u32,
        key: &CStr,
        kind: u16,
        option: Option<Info>,
        take: impl FnOnce(&Data) -> T,
    ) -> io::Result<T> {
        let (options, count) = option.as_ref().map_or((null(), 0), |info| (std::ptr::from_ref(info), 1));
        let mut value = null_mut();
        // SAFETY: on success the value is set, in memory from `malloc` that is the caller's.
        unsafe {
            let status = (self.get)(&Proc { rank, ..self.me }, key.as_ptr(), options, count, &mut value);
            self.check(&format!("PMIx_Get of {key:?}"), status)?;
            let taken = ((*value).kind == kind).then(|| take(&(*value).data));
            libc::free(value.cast::<c_void>());
            taken.ok_or_else(|| io::Error::other(format!("{key:?} has an unexpected type")))
        }
    }

    /// Publishes `bytes`, which must not be empty, and returns once every rank has and all are at hand.
    pub fn exchange(&self, key: &CStr, bytes: &[u8]) -> io::Result<()> {
        let mut value =
            Value { kind: BYTE_OBJECT, data: Data { bytes: Bytes(bytes.as_ptr().cast_mut(), bytes.len()) } };
        let collect = Info::new(b"pmix.collect", BOOL, |data| data.flag = true);
        // SAFETY: each call only reads what it is given, and keeps copies.
        unsafe {
            self.check("PMIx_Put", (self.put)(SCOPE_GLOBAL, key.as_ptr(), &mut value))?;
            self.check("PMIx_Commit", (self.commit)())?;
            self.check("PMIx_Fence", (self.fence)(&Proc { rank: WHOLE_JOB, ..self.me }, 1, &collect, 1))
        }
    }

    pub fn abort(&self, status: i32) -> io::Result<()> {
        // SAFETY: no list of processes means the whole job.
        self.check("PMIx_Abort", unsafe { (self.abort)(status, c"".as_ptr(), null(), 0) })
    }

    pub fn finalize(&self) -> io::Result<()> {
        // SAFETY: it takes an empty list. Later calls fail with an error.
        self.check("PMIx_Finalize", unsafe { (self.finalize)(null(), 0) })
    }

    fn check(&self, call: &str, status: Status) -> io::Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the call returns a static string for any status.
        let name = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(io::Error::other(format!("{call} failed with {}", name.to_string_lossy())))
    }
}
