//! The user's reduction operations.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use hawser_core::runtime::lock;
use hawser_core::{OpId, TypeId, UserFunction};
use hawser_proto::Result;

use crate::abi::Abi;
use crate::arg::{self, Buffer, Form};
use crate::body::datatype::type_extent;
use crate::handle::Handle;

type Callback<A, Count> = unsafe extern "C" fn(*mut u8, *mut u8, &mut Count, &mut Handle<A, TypeId>);

/// Calls `function` in as many pieces as it takes for each count to fit its C type.
///
/// # Safety
/// `function` is an `MPI_User_function` whose count is a `Count`, which can hold `most`.
unsafe fn wrap<A: Abi, Count: TryFrom<usize> + 'static>(function: *mut c_void, most: usize) -> UserFunction {
    // SAFETY: the caller's promise.
    let callback = unsafe { std::mem::transmute::<*mut c_void, Callback<A, Count>>(function) };
    Arc::new(move |input, inout, count, datatype| {
        for done in (0..count).step_by(most) {
            let extent =
                if done == 0 { 0 } else { type_extent(datatype).expect("the reduction holds its datatype") };
            let offset = done as isize * extent;
            let Ok(mut piece) = Count::try_from(most.min(count - done)) else {
                unreachable!("the count was capped")
            };
            // SAFETY: the engine passes two arrays of `count` instances, and this is a part of each.
            unsafe {
                callback(
                    input.wrapping_offset(offset),
                    inout.wrapping_offset(offset),
                    &mut piece,
                    &mut Handle::new(datatype),
                )
            };
        }
    })
}

pub fn op_create<A: Abi>(function: *mut c_void, commutes: bool, form: Form) -> Result<OpId> {
    arg::pointer(function, "user_fn")?;
    // SAFETY: each form's C prototype gives the function that type of count.
    let function = unsafe {
        match form {
            Form::Small => wrap::<A, c_int>(function, c_int::MAX as usize),
            Form::Large => wrap::<A, i64>(function, i64::MAX as usize),
        }
    };
    Ok(lock()?.add_op(function, commutes))
}

pub fn op_free<A: Abi>(handle: &mut Handle<A, OpId>) -> Result<()> {
    lock()?.free_op(handle.get("op")?)?;
    handle.clear();
    Ok(())
}

pub fn op_commutative(op: OpId) -> Result<bool> {
    lock()?.op_commutes(op)
}

pub fn reduce_local(input: Buffer, inout: Buffer, count: usize, id: TypeId, op: OpId) -> Result<()> {
    let mut mpi = lock()?;
    let datatype = mpi.committed_type(id)?;
    let (input, inout) = (input.data(count, datatype)?, inout.data(count, datatype)?);
    mpi.reduce_local(input, inout, id, op)
}
