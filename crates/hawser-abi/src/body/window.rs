//! Windows: making and freeing them, and their hints, attributes and error handlers.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::ptr::{null_mut, with_exposed_provenance_mut};

use hawser_core::runtime::{Origin, lock};
use hawser_core::{CommId, GroupId, Shape, WinId, WindowMemory};
use hawser_proto::{ErrorClass, Result, error};

use crate::abi::Abi;
use crate::arg::{self, Buffer};
use crate::body::attribute;
use crate::body::comm::comm_group;
use crate::body::errhandler::{self, ErrhandlerId, Owner};
use crate::body::info::{Info, InfoId};
use crate::body::name::{self, Object};
use crate::failure::Outcome;
use crate::handle::{Handle, freed};
use crate::registry::Global;

type Address = *mut c_void;

/// The standard's hints with their defaults. Only the last changes what Hawser does, and only at creation.
const HINTS: [(&str, &str); 7] = [
    ("no_locks", "false"),
    ("accumulate_ordering", "rar,raw,war,waw"),
    ("accumulate_ops", "same_op_no_op"),
    ("mpi_accumulate_granularity", "0"),
    ("same_size", "false"),
    ("same_disp_unit", "false"),
    (NONCONTIG, "false"),
];
const NONCONTIG: &str = "alloc_shared_noncontig";

/// The predefined attributes, whose addresses C is given, and the hints.
struct Facts {
    base: usize,
    size: isize,
    disp_unit: c_int,
    flavor: c_int,
    model: c_int,
    hints: Info,
}

static FACTS: Global<BTreeMap<u32, Box<Facts>>> = Global::new(BTreeMap::new());

fn facts<T>(window: WinId, look: impl FnOnce(&mut Facts) -> T) -> Result<T> {
    FACTS.lock().get_mut(&window.0).map(|facts| look(facts)).ok_or_else(freed::<WinId>)
}

impl Object for WinId {
    fn check(self) -> Result<()> {
        facts(self, |_| ())
    }
}

fn accept_hints(kept: &mut Info, given: &Info) {
    for (key, _) in HINTS {
        if let Some(value) = given.get(key.as_bytes()) {
            kept.set(key, value);
        }
    }
}

fn shape(size: isize, disp_unit: isize) -> Result<Shape> {
    if disp_unit <= 0 {
        return Err(error!(Disp, "disp_unit is {disp_unit}, which is not positive"));
    }
    Ok(Shape { bytes: arg::natural(size as i64, "size", ErrorClass::Size)?, unit: disp_unit as usize })
}

fn create<A: Abi>(
    comm: CommId,
    shape: Result<Shape>,
    origin: Origin,
    flavor: c_int,
    given: &Info,
) -> Result<(Address, WinId)> {
    let mut mpi = lock()?;
    let (rank, window) = (mpi.comms.rank(comm)?, mpi.create_window(comm, shape, origin)?);
    let (Shape { bytes, unit }, base) = mpi.rma().window_part(window, rank as i32)?;
    drop(mpi);
    let base = base.expect("a rank is near itself");
    let mut hints = Info::default();
    HINTS.into_iter().for_each(|(key, value)| hints.set(key, value));
    hints.set_memory_kinds();
    accept_hints(&mut hints, given);
    let (size, disp_unit) = (bytes as isize, arg::narrow::<A, _>(unit));
    let facts =
        Facts { base: base.expose_provenance(), size, disp_unit, flavor, model: A::WIN_UNIFIED, hints };
    FACTS.lock().insert(window.0, Box::new(facts));
    errhandler::inherit(Owner::Win(None), Owner::Win(Some(window)));
    Ok((base.cast(), window))
}

pub fn win_create<A: Abi>(
    base: Buffer,
    size: isize,
    disp_unit: isize,
    info: Option<InfoId>,
    comm: CommId,
) -> Result<WinId> {
    let shape = shape(size, disp_unit).and_then(|shape| match base.address().is_null() && size > 0 {
        true => Err(error!(Base, "base is a null pointer, but size is {size}")),
        false => Ok(shape),
    });
    // SAFETY: the standard has the program keep this memory until the window is freed.
    let origin = Origin::Given(unsafe { WindowMemory::private(base.address(), ()) });
    Ok(create::<A>(comm, shape, origin, A::WIN_FLAVOR_CREATE, &Info::of(info)?)?.1)
}

pub fn win_allocate<A: Abi>(
    size: isize,
    disp_unit: isize,
    info: Option<InfoId>,
    comm: CommId,
) -> Result<(Address, WinId)> {
    create::<A>(comm, shape(size, disp_unit), Origin::Allocated, A::WIN_FLAVOR_ALLOCATE, &Info::of(info)?)
}

pub fn win_allocate_shared<A: Abi>(
    size: isize,
    disp_unit: isize,
    info: Option<InfoId>,
    comm: CommId,
) -> Result<(Address, WinId)> {
    let hints = Info::of(info)?;
    let apart =
        hints.get(NONCONTIG.as_bytes()).is_some_and(|value| value.trim_ascii().eq_ignore_ascii_case(b"true"));
    create::<A>(comm, shape(size, disp_unit), Origin::Shared { apart }, A::WIN_FLAVOR_SHARED, &hints)
}

pub fn win_create_dynamic<A: Abi>(info: Option<InfoId>, comm: CommId) -> Result<WinId> {
    let origin = Origin::Given(WindowMemory::dynamic());
    Ok(create::<A>(comm, shape(0, 1), origin, A::WIN_FLAVOR_DYNAMIC, &Info::of(info)?)?.1)
}

/// A part that this process cannot load from has size 0. `None` asks for the first part that is not empty.
pub fn win_shared_query<A: Abi>(window: WinId, rank: Option<c_int>) -> Result<(usize, usize, Address)> {
    if facts(window, |facts| facts.flavor)? == A::WIN_FLAVOR_DYNAMIC {
        return Err(error!(RmaFlavor, "a dynamic window has no memory to share"));
    }
    let mut mpi = lock()?;
    let comm = mpi.rma().window_comm(window)?;
    let mut ranks = 0..mpi.comms.size(comm)? as c_int;
    let mut filled =
        |&rank: &c_int| mpi.rma().window_part(window, rank).is_ok_and(|(shape, _)| shape.bytes > 0);
    let rank = rank.or_else(|| ranks.find(&mut filled)).unwrap_or(0);
    let (Shape { bytes, unit }, base) = mpi.rma().window_part(window, rank)?;
    Ok(base.map_or((0, unit, null_mut()), |base| (bytes, unit, base.cast())))
}

pub fn win_attach(window: WinId, base: Buffer, size: isize) -> Result<()> {
    let bytes = arg::natural(size as i64, "size", ErrorClass::Size)?;
    if base.address().is_null() && bytes > 0 {
        return Err(error!(RmaAttach, "base is a null pointer, but size is {size}"));
    }
    // SAFETY: the standard has the program keep this memory for as long as it is attached.
    unsafe { lock()?.rma().attach(window, base.address(), bytes) }
}

pub fn win_detach(window: WinId, base: Buffer) -> Result<()> {
    lock()?.detach_memory(window, base.address())
}

/// Delete callbacks may free the window's memory, so they run only once no rank can touch it.
pub fn win_free<A: Abi>(handle: &mut Handle<A, WinId>) -> Outcome<()> {
    let window = handle.get("win")?;
    lock()?.quiesce_window(window)?;
    attribute::delete_all::<A, _>(window)?;
    // Our tables go first: once the engine lets go of the id, another thread may be given it.
    errhandler::forget(Owner::Win(Some(window)));
    name::forget(window);
    FACTS.lock().remove(&window.0);
    lock()?.free_window(window)?;
    handle.clear();
    Ok(())
}

pub fn win_get_group(window: WinId) -> Result<GroupId> {
    let comm = lock()?.rma().window_comm(window)?;
    comm_group(comm)
}

pub fn win_set_info(window: WinId, info: Option<InfoId>) -> Result<()> {
    let given = Info::of(info)?;
    facts(window, |facts| accept_hints(&mut facts.hints, &given))
}

pub fn win_get_info(window: WinId) -> Result<InfoId> {
    facts(window, |facts| facts.hints.clone()).map(Info::publish)
}

pub fn win_create_keyval(copy: Address, delete: Address, extra_state: Address) -> Result<u32> {
    attribute::create_keyval::<WinId>(copy, delete, extra_state)
}

pub fn win_free_keyval<A: Abi>(key: &mut c_int) -> Result<()> {
    attribute::free_keyval::<A, WinId>(key)
}

pub fn win_get_attr<A: Abi>(window: WinId, key: c_int, value: &mut Address) -> Result<bool> {
    let predefined = facts(window, |facts| {
        let attributes: [(c_int, Address); 5] = [
            (A::WIN_BASE, with_exposed_provenance_mut(facts.base)),
            (A::WIN_SIZE, (&raw mut facts.size).cast()),
            (A::WIN_DISP_UNIT, (&raw mut facts.disp_unit).cast()),
            (A::WIN_CREATE_FLAVOR, (&raw mut facts.flavor).cast()),
            (A::WIN_MODEL, (&raw mut facts.model).cast()),
        ];
        attributes.into_iter().find(|(known, _)| *known == key)
    })?;
    let Some((_, address)) = predefined else { return attribute::get_attr(window, key, value) };
    *value = address;
    Ok(true)
}

fn owner(window: WinId) -> Result<Owner> {
    window.check().map(|()| Owner::Win(Some(window)))
}

pub fn win_create_errhandler(function: Address) -> Result<ErrhandlerId> {
    errhandler::create::<WinId>(function)
}

pub fn win_set_errhandler(window: WinId, handler: ErrhandlerId) -> Result<()> {
    errhandler::set::<WinId>(owner(window)?, handler)
}

pub fn win_get_errhandler(window: WinId) -> Result<ErrhandlerId> {
    owner(window).map(errhandler::get)
}

pub fn win_call_errhandler<A: Abi>(window: WinId, code: c_int) -> Result<()> {
    owner(window).map(|owner| errhandler::call::<A>("MPI_Win_call_errhandler", owner, code))
}
