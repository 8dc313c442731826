//! Copying with non-temporal stores, which bypass the cache.

use std::mem::MaybeUninit;

use crate::{LINE, UserBuf};

/// Scattered data is packed in pieces that stay in the first-level cache.
const STAGE_BYTES: usize = 2048;

impl UserBuf {
    /// Like [`Self::read_at`], for bytes that a distant core will read next. `into` starts a cache line.
    pub fn read_past_cache(&self, offset: usize, into: &mut [u8]) {
        let source = self.part(offset, into.len());
        // SAFETY: each copy reads as many bytes as it is given room for, from a checked part of this
        // buffer or from the stage, which has just been filled that far.
        unsafe {
            if let Some(from) = source.contiguous() {
                stream(from, into);
            } else {
                let mut stage = MaybeUninit::<[u8; STAGE_BYTES]>::uninit();
                for (index, piece) in into.chunks_mut(STAGE_BYTES).enumerate() {
                    source.read_raw(index * STAGE_BYTES, stage.as_mut_ptr().cast(), piece.len());
                    stream(stage.as_ptr().cast(), piece);
                }
            }
            // Such stores are not ordered before a later release without this.
            #[cfg(target_arch = "x86_64")]
            std::arch::x86_64::_mm_sfence();
        }
    }
}

/// # Safety
/// `from` is readable for the length of `into`, and a store fence follows before anyone reads that.
unsafe fn stream(from: *const u8, into: &mut [u8]) {
    assert!(into.as_ptr().addr().is_multiple_of(LINE));
    let streamed = if cfg!(target_arch = "x86_64") { into.len() / LINE * LINE } else { 0 };
    // SAFETY: every access lies within the length, and each streaming store is aligned.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        for at in (0..streamed).step_by(16) {
            use std::arch::x86_64::{_mm_loadu_si128, _mm_stream_si128};
            _mm_stream_si128(into.as_mut_ptr().add(at).cast(), _mm_loadu_si128(from.add(at).cast()));
        }
        from.add(streamed).copy_to_nonoverlapping(into.as_mut_ptr().add(streamed), into.len() - streamed);
    }
}
