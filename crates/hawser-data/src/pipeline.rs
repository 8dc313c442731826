//! Double buffering for GPU memory: the GPU copies one piece through a pinned staging buffer, while the CPU handles
//! another.

use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};

use hawser_sys::gpu::Stage;

use crate::UserBuf;

/// Bounds the pinned memory. Further transfers wait for each of their copies.
const MAX_PIPELINES: usize = 32;

/// Relaxed: it only counts.
static PIPELINES: AtomicUsize = AtomicUsize::new(0);

#[derive(Default)]
struct Slot {
    stage: Option<Stage>,
    /// The packed bytes that are in the stage, or on their way there.
    holds: Range<usize>,
}

impl Slot {
    fn stage(&mut self, of: &UserBuf) -> &mut Stage {
        self.stage.get_or_insert_with(|| Stage::take(of.gpu().expect("the buffer is on a GPU")))
    }

    /// Starts to copy what the slot holds: into its stage if `PACK`, or else out.
    fn start<const PACK: bool>(&mut self, data: &UserBuf) {
        if !self.holds.is_empty() {
            // SAFETY: dropping a stage settles it, and stages are dropped before their transfer ends.
            unsafe { data.start_staging::<PACK>(self.holds.clone(), self.stage(data)) };
        }
    }

    fn fetch(&mut self, data: &UserBuf, Range { start, end }: Range<usize>) {
        self.holds = start..end.min(start + Stage::BYTES);
        self.start::<true>(data);
    }
}

/// Serves one transfer of one buffer, in one direction.
#[derive(Default)]
pub(crate) struct Stages {
    current: Slot,
    other: Slot,
}

impl Stages {
    /// The first bytes of `rest`, which is not empty.
    pub fn read(&mut self, data: &UserBuf, rest: Range<usize>) -> &[u8] {
        let Self { current, other } = self;
        if !current.holds.contains(&rest.start) {
            std::mem::swap(current, other);
            if !current.holds.contains(&rest.start) {
                current.fetch(data, rest.clone());
            }
            other.fetch(data, current.holds.end..rest.end);
        }
        let (at, len) = (rest.start - current.holds.start, current.holds.end.min(rest.end) - rest.start);
        // SAFETY: the GPU has filled that part of the stage, and nothing changes it while `self` is borrowed.
        unsafe { std::slice::from_raw_parts(current.stage(data).settled().add(at), len) }
    }

    pub fn write(&mut self, into: &UserBuf, offset: usize, from: &UserBuf) {
        let (Self { current, other }, mut done) = (self, 0);
        while done < from.len() {
            if current.holds.end != offset + done || current.holds.len() == Stage::BYTES {
                current.start::<false>(into);
                std::mem::swap(current, other);
                current.holds = offset + done..offset + done;
            }
            let at = current.holds.len();
            let len = (Stage::BYTES - at).min(from.len() - done);
            // SAFETY: the stage has that much room left, and the GPU is done with it.
            unsafe { from.read_raw(done, current.stage(into).settled().add(at), len) };
            current.holds.end += len;
            done += len;
        }
    }

    pub fn finish_writing(&mut self, into: &UserBuf) {
        self.current.start::<false>(into);
        *self = Self::default();
    }
}

/// Reads ahead or writes behind for one transfer, if its buffer is on a GPU. Drop it before the transfer ends.
#[derive(Default)]
pub struct Pipeline(Option<Box<Counted>>);

struct Counted(Stages);

impl Drop for Counted {
    fn drop(&mut self) {
        PIPELINES.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Pipeline {
    #[inline]
    fn stages(&mut self, data: &UserBuf) -> Option<&mut Stages> {
        data.gpu()?;
        let admit = |open| (open < MAX_PIPELINES).then_some(open + 1);
        if self.0.is_none() && PIPELINES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, admit).is_ok() {
            self.0 = Some(Box::new(Counted(Stages::default())));
        }
        Some(&mut self.0.as_mut()?.0)
    }

    /// The first bytes of `rest`, which is not empty. After `None`, the caller reads `data` itself.
    #[inline]
    pub fn read(&mut self, data: &UserBuf, rest: Range<usize>) -> Option<&[u8]> {
        Some(self.stages(data)?.read(data, rest))
    }

    /// The bytes may not be in place until [`Self::finish_writing`].
    #[inline]
    pub fn write(&mut self, into: &UserBuf, offset: usize, from: &[u8]) {
        let Some(stages) = self.stages(into) else { return into.write_at(offset, from) };
        // SAFETY: it is only read, and only during this call.
        stages.write(into, offset, &unsafe { UserBuf::from_raw(from.as_ptr().cast_mut(), from.len()) });
    }

    #[inline]
    pub fn finish_writing(self, into: &UserBuf) {
        if let Some(mut counted) = self.0 {
            counted.0.finish_writing(into);
        }
    }
}
