//! The user's reduction operations.

use std::collections::BTreeMap;
use std::ffi::{c_int, c_void};
use std::sync::{Arc, OnceLock};

use hawser_core::runtime::lock;
use hawser_core::{OpId, Reduction, TypeId, UserFunction};
use hawser_proto::Result;

use crate::abi::Abi;
use crate::arg::{self, Buffer, Form};
use crate::body::datatype::type_extent;
use crate::body::user_state::{UserState, destroy_unused};
use crate::handle::Handle;
use crate::language::Language;
use crate::registry::Global;

/// Only the C++ bindings look at the last argument.
type Callback<Count> = unsafe extern "C" fn(*mut u8, *mut u8, &mut Count, *mut c_void, usize);

/// Those bindings create every operation with one function of theirs, and then name the user's.
type CxxFunction = Arc<OnceLock<usize>>;
static CXX_FUNCTIONS: Global<BTreeMap<u32, CxxFunction>> = Global::new(BTreeMap::new());

pub fn set_cxx_function(op: OpId, function: *mut c_void) -> Result<()> {
    if let Some(slot) = CXX_FUNCTIONS.lock().remove(&op.0) {
        slot.get_or_init(|| function.expose_provenance());
    }
    Ok(())
}

/// Calls `function` in as many pieces as it takes for each count to fit its C type.
///
/// # Safety
/// `function` is an `MPI_User_function` whose count is a `Count`, which can hold `most`.
unsafe fn wrap<A: Abi, Count: TryFrom<usize> + 'static>(
    function: *mut c_void,
    most: usize,
    cxx: CxxFunction,
) -> UserFunction {
    let language = Language::take();
    // SAFETY: the caller's promise.
    let callback = unsafe { std::mem::transmute::<*mut c_void, Callback<Count>>(function) };
    Arc::new(move |input, inout, count, datatype| {
        for done in (0..count).step_by(most) {
            let extent =
                if done == 0 { 0 } else { type_extent(datatype).expect("the reduction holds its datatype") };
            let offset = done as isize * extent;
            let Ok(mut piece) = Count::try_from(most.min(count - done)) else {
                unreachable!("the count was capped")
            };
            let mut handle = Handle::<A, TypeId>::new(datatype);
            let mut int = if language == Language::C { 0 } else { handle.to_int() };
            let handle =
                if language == Language::C { (&raw mut handle).cast() } else { (&raw mut int).cast() };
            // SAFETY: the engine passes two arrays of `count` instances, and this is a part of each.
            unsafe {
                callback(
                    input.wrapping_offset(offset),
                    inout.wrapping_offset(offset),
                    &mut piece,
                    handle,
                    cxx.get().copied().unwrap_or(0),
                )
            };
        }
    })
}

pub fn op_create<A: Abi>(function: *mut c_void, commutes: bool, form: Form) -> Result<OpId> {
    arg::pointer(function, "user_fn")?;
    let cxx = CxxFunction::default();
    // SAFETY: each form's C prototype gives the function that type of count.
    let function = unsafe {
        match form {
            Form::Small => wrap::<A, c_int>(function, c_int::MAX as usize, cxx.clone()),
            Form::Large => wrap::<A, i64>(function, i64::MAX as usize, cxx.clone()),
        }
    };
    let op = lock()?.ops.add(function, commutes);
    CXX_FUNCTIONS.lock().insert(op.0, cxx);
    Ok(op)
}

pub fn op_create_x<A: Abi>(
    function: *mut c_void,
    destructor: *mut c_void,
    commutes: bool,
    state: *mut c_void,
) -> Result<OpId> {
    type WithState<A> = unsafe extern "C" fn(*mut u8, *mut u8, i64, Handle<A, TypeId>, *mut c_void);
    arg::pointer(function, "user_fn_x")?;
    // SAFETY: the C prototype gives the two functions these types.
    let (callback, state) = unsafe {
        (std::mem::transmute::<*mut c_void, WithState<A>>(function), UserState::new(state, destructor))
    };
    // SAFETY: the engine passes two arrays of `count` instances.
    let function: UserFunction = Arc::new(move |input, inout, count, datatype| unsafe {
        callback(input, inout, count as i64, Handle::new(datatype), state.pointer())
    });
    Ok(lock()?.ops.add(function, commutes))
}

pub fn op_free<A: Abi>(handle: &mut Handle<A, OpId>) -> Result<()> {
    lock()?.ops.free(handle.get("op")?)?;
    handle.clear();
    destroy_unused();
    Ok(())
}

pub fn op_commutative(op: OpId) -> Result<bool> {
    lock()?.ops.commutes(op)
}

#[inline(always)]
pub fn reduce_local<A: Abi>(input: Buffer, inout: Buffer, count: usize, id: TypeId, op: OpId) -> Result<()> {
    let mut mpi = lock()?;
    let datatype = mpi.types.committed(id)?;
    let (input, inout) = (input.data(count, datatype)?, inout.data(count, datatype)?);
    if A::FOLLOWS_MPICH {
        super::strict::check_reduction(&Reduction {
            send: Some(input.clone()),
            receive: inout.clone(),
            datatype: id,
            op,
        })?;
    }
    mpi.reduce_local(input, inout, id, op)
}
