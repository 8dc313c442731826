//! The return addresses on the calling thread's stack, and where on it they lie.

use std::ffi::{c_int, c_void};

unsafe extern "C" {
    fn _Unwind_Backtrace(
        visit: extern "C" fn(*mut c_void, *mut c_void) -> c_int,
        argument: *mut c_void,
    ) -> c_int;
    fn _Unwind_GetIP(context: *mut c_void) -> usize;
    fn _Unwind_GetCFA(context: *mut c_void) -> usize;
}

#[derive(Clone, Copy)]
pub struct Caller {
    pub return_address: usize,
    /// How many bytes above the anchor it is stored, if it was found there.
    pub offset: Option<usize>,
}

/// The word that lies `offset` bytes above `anchor`.
///
/// # Safety
/// That must be within the calling thread's stack, and aligned.
#[inline(always)]
pub unsafe fn word_above(anchor: usize, offset: usize) -> usize {
    // SAFETY: the caller's promise. The frames are not this code's, so the compiler must assume nothing of them.
    unsafe { std::ptr::with_exposed_provenance::<usize>(anchor + offset).read_volatile() }
}

/// Unwinds the callers of the function that has a variable at `anchor`, innermost first, while `visit` says so.
/// It takes about a microsecond for each.
pub fn above(anchor: &usize, visit: &mut dyn FnMut(Caller) -> bool) {
    struct Walk<'a> {
        anchor: usize,
        visit: &'a mut dyn FnMut(Caller) -> bool,
    }
    extern "C" fn step(context: *mut c_void, walk: *mut c_void) -> c_int {
        // SAFETY: the unwinder has passed this context, and the argument from below.
        let (walk, return_address, stack_pointer) =
            unsafe { (&mut *walk.cast::<Walk>(), _Unwind_GetIP(context), _Unwind_GetCFA(context)) };
        if stack_pointer <= walk.anchor {
            return 0;
        }
        // The function that was called has stored it, at the top of its frame or not far below.
        let offsets = (0..stack_pointer - walk.anchor).step_by(size_of::<usize>()).rev();
        // SAFETY: these words lie between a variable and a frame of this stack.
        let offset =
            offsets.take(512).find(|&offset| unsafe { word_above(walk.anchor, offset) } == return_address);
        c_int::from(return_address == 0 || !(walk.visit)(Caller { return_address, offset }))
    }
    let mut walk = Walk { anchor: std::ptr::from_ref(anchor).expose_provenance(), visit };
    // SAFETY: the argument outlives the call.
    unsafe { _Unwind_Backtrace(step, (&raw mut walk).cast()) };
}
