//! Info objects: ordered pairs of strings, usable before `MPI_Init` and after `MPI_Finalize`.

use std::ffi::{OsString, c_int};
use std::os::unix::ffi::OsStringExt;

use hawser_core::runtime;
use hawser_proto::{Result, error};

use crate::abi::Abi;
use crate::arg::Text;
use crate::body::errhandler;
use crate::handle::{Handle, freed};
use crate::ordered::Ordered;
use crate::registry::{Global, Registry};

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct InfoId(pub u32);

impl InfoId {
    pub const ENV: Self = Self(0);
}

#[derive(Clone, Default)]
pub struct Info(Ordered<Vec<u8>, Vec<u8>>);

static INFOS: Global<Registry<Info>> = Global::new(Registry::new());

impl Info {
    /// A copy of an argument. The null handle holds no hints.
    pub fn of(info: Option<InfoId>) -> Result<Self> {
        info.map_or(Ok(Self::default()), |info| read(info, |info| info.clone()))
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        self.0.get(key).map(Vec::as_slice)
    }

    pub fn set(&mut self, key: impl Into<Vec<u8>>, value: impl Into<Vec<u8>>) {
        self.0.insert(key.into(), value.into());
    }

    /// Says which kinds of memory buffers may be in (MPI 5.0, section 11.4.3). A program looks for the very
    /// words that it has asked for, so each restriction of a GPU's kind is listed too.
    pub fn set_memory_kinds(&mut self) {
        let gpus = ",cuda,cuda:device,cuda:host,cuda:managed,rocm,rocm:device,rocm:host,rocm:managed";
        let gpus = if runtime::takes_gpu_buffers() { gpus } else { "" };
        self.set("mpi_memory_alloc_kinds", format!("mpi,system{gpus}"));
    }

    /// Reports back through an argument, unless that cannot be changed.
    pub fn amend(info: InfoId, key: &str, value: String) {
        _ = change(info, |info| info.set(key, value));
    }

    /// Hands it to the user, who frees it.
    pub fn publish(self) -> InfoId {
        InfoId(INFOS.lock().insert(self))
    }

    /// `MPI_INFO_ENV` (MPI 5.0, section 11.2.1).
    fn environment() -> Self {
        let mut info = Self::default();
        let words: Vec<_> = std::env::args_os().map(OsString::into_vec).collect();
        if let Some((command, arguments)) = words.split_first() {
            info.set("command", command.clone());
            if !arguments.is_empty() {
                info.set("argv", arguments.join(&b' '));
            }
        }
        let size = runtime::is_initialized().then(|| runtime::launcher().size().to_string());
        if let Some(size) = size.or_else(|| std::env::var("OMPI_COMM_WORLD_SIZE").ok()) {
            info.set("maxprocs", size);
        }
        if let Some(requested) = std::env::var_os("OMPI_MCA_mpi_memory_alloc_kinds") {
            info.set("mpi_memory_alloc_kinds", requested.into_vec());
        }
        info.set("mpi_initial_errhandler", errhandler::initial().name());
        info.set("host", hawser_sys::process::host_name());
        info.set("arch", std::env::consts::ARCH);
        if let Ok(directory) = std::env::current_dir() {
            info.set("wdir", directory.into_os_string().into_vec());
        }
        info
    }
}

fn read<T>(info: InfoId, reader: impl FnOnce(&mut Info) -> T) -> Result<T> {
    if info == InfoId::ENV { Ok(reader(&mut Info::environment())) } else { change(info, reader) }
}

fn change<T>(info: InfoId, changer: impl FnOnce(&mut Info) -> T) -> Result<T> {
    if info == InfoId::ENV {
        return Err(error!(Info, "MPI_INFO_ENV cannot be changed or freed"));
    }
    INFOS.lock().get(info.0).map(changer).ok_or_else(freed::<InfoId>)
}

fn check_key<A: Abi>(key: &[u8]) -> Result<()> {
    let longest = A::MAX_INFO_KEY as usize - 1;
    if key.is_empty() || key.len() > longest {
        return Err(error!(InfoKey, "the key \"{}\" does not have 1 to {longest} bytes", key.escape_ascii()));
    }
    Ok(())
}

fn value_of<A: Abi>(info: InfoId, key: &[u8]) -> Result<Option<Vec<u8>>> {
    check_key::<A>(key)?;
    read(info, |info| info.get(key).map(<[u8]>::to_vec))
}

pub fn info_create() -> Result<InfoId> {
    Ok(Info::default().publish())
}

pub fn info_create_env(_argc: c_int) -> Result<InfoId> {
    info_dup(InfoId::ENV)
}

pub fn info_dup(info: InfoId) -> Result<InfoId> {
    Ok(Info::of(Some(info))?.publish())
}

pub fn info_free<A: Abi>(handle: &mut Handle<A, InfoId>) -> Result<()> {
    let info = handle.get("info")?;
    change(info, |_| ())?;
    INFOS.lock().remove(info.0);
    handle.clear();
    Ok(())
}

pub fn info_set<A: Abi>(info: InfoId, key: &[u8], value: &[u8]) -> Result<()> {
    check_key::<A>(key)?;
    let longest = A::MAX_INFO_VAL as usize - 1;
    if value.len() > longest {
        return Err(error!(InfoValue, "the value has {} bytes, and the limit is {longest}", value.len()));
    }
    change(info, |info| info.set(key, value))
}

pub fn info_delete<A: Abi>(info: InfoId, key: &[u8]) -> Result<()> {
    check_key::<A>(key)?;
    let removed = change(info, |info| info.0.remove(key))?;
    removed.map(drop).ok_or_else(|| error!(InfoNokey, "there is no key \"{}\"", key.escape_ascii()))
}

pub fn info_get<A: Abi>(info: InfoId, key: &[u8], longest: usize, out: Text) -> Result<bool> {
    let Some(value) = value_of::<A>(info, key)? else { return Ok(false) };
    out.write(&value, longest + 1)?;
    Ok(true)
}

pub fn info_get_string<A: Abi>(info: InfoId, key: &[u8], capacity: &mut usize, out: Text) -> Result<bool> {
    let Some(value) = value_of::<A>(info, key)? else { return Ok(false) };
    out.write(&value, *capacity)?;
    *capacity = value.len() + 1;
    Ok(true)
}

pub fn info_get_valuelen<A: Abi>(info: InfoId, key: &[u8], length: &mut c_int) -> Result<bool> {
    let Some(value) = value_of::<A>(info, key)? else { return Ok(false) };
    *length = value.len() as c_int;
    Ok(true)
}

pub fn info_get_nkeys(info: InfoId) -> Result<usize> {
    read(info, |info| info.0.len())
}

pub fn info_get_nthkey<A: Abi>(info: InfoId, n: usize, out: Text) -> Result<()> {
    read(info, |Info(pairs)| {
        let keys = pairs.len();
        let key = pairs.nth_key(n).ok_or_else(|| error!(Arg, "n is {n}, but there are {keys} keys"))?;
        out.write(key, A::MAX_INFO_KEY as usize).map(drop)
    })?
}
