//! Copies and hints for memory whose cache lines another core may hold.

use std::ptr::copy_nonoverlapping;

#[cfg(target_arch = "x86_64")]
use crate::vectors::Vectors;

pub const LINE: usize = 64;
/// How far a copy prefetches: enough to cover a trip to another core or to memory, and to cross pages, where the
/// processor's own prefetching stops.
pub(crate) const AHEAD: usize = 2048;

/// Prefetches a cache line for writing. Any address will do.
#[inline(always)]
pub fn claim_line(address: *const u8) {
    // SAFETY: a prefetch never faults, and changes nothing that a program can see.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pstl1keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

/// Prefetches a cache line for reading. Any address will do.
#[inline(always)]
pub fn fetch_line(address: *const u8) {
    // SAFETY: as in `claim_line`.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::asm!("prefetcht1 [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl2keep, [{}]", in(reg) address, options(nostack, preserves_flags, readonly));
    }
}

/// `memcpy`, except at the sizes of a ring's chunks on older processors, where its string instruction is 15 %
/// slower between cores. On Zen 5 it is twice as fast as any loop, so those with full AVX-512 keep it.
///
/// # Safety
/// Both pointers are valid for `len` bytes, which do not overlap.
#[inline(never)]
pub(crate) unsafe fn copy_lines(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: the caller's promise, and the processor has what the function was compiled for.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        if (2 * AHEAD..=64 << 10).contains(&len) && Vectors::widest() == Vectors::Avx2 {
            return copy_asking_ahead(from, to, len);
        }
        copy_nonoverlapping(from, to, len)
    }
}

/// # Safety
/// As for [`copy_lines`], with at least [`AHEAD`] bytes.
#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "avx2")]
unsafe fn copy_asking_ahead(from: *const u8, to: *mut u8, len: usize) {
    let mut at = 0;
    // SAFETY: every copy lies within the length.
    unsafe {
        while at + AHEAD + LINE <= len {
            fetch_line(from.add(at + AHEAD));
            claim_line(to.add(at + AHEAD));
            copy_nonoverlapping(from.add(at), to.add(at), LINE);
            at += LINE;
        }
        while at + LINE < len {
            // Keeps the compiler from turning this loop back into `memcpy`.
            std::hint::black_box(());
            copy_nonoverlapping(from.add(at), to.add(at), LINE);
            at += LINE;
        }
        copy_nonoverlapping(from.add(len - LINE), to.add(len - LINE), LINE);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_copy_moves_exactly_its_bytes_at_any_length_and_alignment() {
        let mut rng = fastrand::Rng::with_seed(1);
        let source = Vec::from_iter((0..70_000).map(|_| rng.u8(1..)));
        for len in (4096..4230).chain(65_530..65_540) {
            let (from, to, mut target) = (rng.usize(..LINE), rng.usize(..LINE), vec![0; source.len()]);
            let copy = copy_lines;
            #[cfg(target_arch = "x86_64")]
            let copy = if Vectors::present() == Vectors::Plain {
                copy
            } else {
                copy_asking_ahead as unsafe fn(_, _, _)
            };
            // SAFETY: both vectors are long enough, and the processor has what the function needs.
            unsafe { copy(source[from..].as_ptr(), target[to..].as_mut_ptr(), len) };
            assert_eq!(target[to..to + len], source[from..from + len]);
            assert_eq!(target.iter().filter(|&&byte| byte != 0).count(), len);
        }
    }
}
