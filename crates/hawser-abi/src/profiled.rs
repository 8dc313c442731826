//! What the entry points use for profiling, beyond `hawser_core::profile`.

use std::ffi::c_int;

use hawser_core::RequestId;

use crate::abi::Abi;
use crate::handle::Handle;

/// The body of a naked function that jumps to `$profiled` or `$checked` if the job is, and else to `$general`. In Rust,
/// the compiler might copy every argument that is on the stack.
macro_rules! choose {
    ($profiled:path, $checked:path, $general:path) => {
        cfg_select! {
            target_arch = "x86_64" => {
                std::arch::naked_asm!(
                    "cmp byte ptr [rip + {observer}], 1", "jae 2f", "jmp {general}",
                    "2: je {profiled}", "jmp {checked}",
                    observer = sym hawser_core::profile::OBSERVER,
                    profiled = sym $profiled, checked = sym $checked, general = sym $general,
                )
            }
            target_arch = "aarch64" => {
                std::arch::naked_asm!(
                    "adrp x16, {observer}", "ldrb w16, [x16, :lo12:{observer}]", "cbnz w16, 2f", "b {general}",
                    "2: tbnz w16, #1, 3f", "b {profiled}", "3: b {checked}",
                    observer = sym hawser_core::profile::OBSERVER,
                    profiled = sym $profiled, checked = sym $checked, general = sym $general,
                )
            }
        }
    };
}

pub(crate) use choose;

/// The requests that a call has started.
///
/// # Safety
/// The call has succeeded with these arguments, and the array outlives the result.
pub unsafe fn started<A: Abi>(
    requests: *const Handle<A, RequestId>,
    count: c_int,
) -> impl Iterator<Item = RequestId> {
    // SAFETY: the caller's promise, as every index is below `count`.
    (0..count as usize).filter_map(move |index| unsafe { requests.add(index).read() }.id())
}
