//! The state of a callback that MPICH's `_x` procedures create, and its destructor.
//!
//! The last use may end under a lock, so the destructor waits for the next call that frees such an object.

use std::ffi::c_void;
use std::ptr::with_exposed_provenance_mut;

use crate::registry::Global;

type Destructor = unsafe extern "C" fn(*mut c_void);

pub struct UserState {
    address: usize,
    destructor: Option<Destructor>,
}

static UNUSED: Global<Vec<(Destructor, usize)>> = Global::new(Vec::new());

impl UserState {
    /// # Safety
    /// `destructor` is null or an `MPIX_Destructor_function`.
    pub unsafe fn new(state: *mut c_void, destructor: *mut c_void) -> Self {
        // SAFETY: the caller's promise.
        let destructor = unsafe { std::mem::transmute::<*mut c_void, Option<Destructor>>(destructor) };
        Self { address: state.expose_provenance(), destructor }
    }

    pub fn pointer(&self) -> *mut c_void {
        with_exposed_provenance_mut(self.address)
    }
}

impl Drop for UserState {
    fn drop(&mut self) {
        UNUSED.lock().extend(self.destructor.map(|destructor| (destructor, self.address)));
    }
}

/// No lock may be held.
pub fn destroy_unused() {
    let unused = std::mem::take(&mut *UNUSED.lock());
    for (destructor, address) in unused {
        // SAFETY: the user gave this function for this state, which nothing refers to any more.
        unsafe { destructor(with_exposed_provenance_mut(address)) }
    }
}
