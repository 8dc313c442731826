//! Mends long data that has arrived with a wrong sum.
//!
//! ```text
//! sender                             receiver
//!          --- Chunk or Grant ---->  the sum is wrong
//!          <------ Resend ---------
//!          --- Patch, Patch, ... ->
//!          <------- Done ----------
//! ```
//!
//! The path goes on meanwhile, since its frames are still in step. A patch is a short copy under its frame's own
//! checksum. So it gets through where a chunk seldom would, and cannot change once it is summed.
//!
//! The program's memory can: a get may read a window that is being written. So the link is blamed only if the patches
//! have the sum that was first claimed.

use std::ops::Range;

use hawser_data::UserBuf;
use hawser_proto::Peer;
use hawser_proto::checksum::DataSum;
use hawser_proto::frame::{Kind, Patch, Resend};
use zerocopy::FromBytes;

use super::State;
use super::damage::Origin;
use super::link::{Answer, OpenRequest};
use crate::lane::Lane;
use crate::rail::IoVec;

const STAGE_BYTES: usize = 1 << 20;

/// A range of a pull that has been asked for again.
pub(super) struct Repair {
    left: Range<usize>,
    claimed: DataSum,
    of_patches: DataSum,
    origin: Origin,
}

/// # Safety
/// The memory is readable during the call.
pub(super) unsafe fn add_memory(sum: &mut DataSum, memory: IoVec) {
    // SAFETY: as the caller promises. The bytes decide nothing but the sum, which at worst is wrong.
    sum.add(unsafe { std::slice::from_raw_parts(memory.start, memory.length) });
}

/// For data that is read by RDMA, and so passes through no frame. It is not empty.
pub(super) fn sum_of(data: &UserBuf) -> DataSum {
    let mut sum = DataSum::default();
    if let Some(start) = data.contiguous() {
        // SAFETY: the buffer vouches for its memory.
        unsafe { add_memory(&mut sum, IoVec { start, length: data.len() }) };
        return sum;
    }
    let mut stage = vec![0; STAGE_BYTES.min(data.len())];
    for offset in (0..data.len()).step_by(STAGE_BYTES) {
        let piece = &mut stage[..STAGE_BYTES.min(data.len() - offset)];
        data.read_at(offset, piece);
        sum.add(piece);
    }
    sum
}

impl State {
    /// Keeps the pull open until that range has come again.
    #[cold]
    pub(super) fn begin_repair(&mut self, peer: Peer, offer: u64, range: Range<usize>, claimed: DataSum) {
        let origin = self.links.entry(peer).path.as_ref().expect("data arrives on a path").origin();
        self.push_control(
            peer,
            Kind::Resend,
            &Resend { offer, start: range.start as u64, end: range.end as u64 },
        );
        let repair = Repair { left: range, claimed, of_patches: DataSum::default(), origin };
        self.transfers.pull(peer, offer).repairs.push_back(repair);
    }

    /// Unlike a request this ends no grant: the peer may be reading the rest.
    pub(super) fn asked_to_resend(&mut self, peer: Peer, Resend { offer, start, end }: Resend) -> Option<()> {
        let offered = self.transfers.offers.get(&offer).filter(|offered| offered.to == peer.rank())?;
        let range =
            Some(start as usize..end as usize).filter(|it| !it.is_empty() && it.end <= offered.data.len())?;
        self.links.entry(peer).requests.push_back(OpenRequest { offer, range, answer: Answer::Patches });
        Some(())
    }

    pub(super) fn patched(&mut self, peer: Peer, inline: &[u8]) -> Option<()> {
        let (Patch { offer, start }, bytes) = Patch::read_from_prefix(inline).ok()?;
        let pull = self.transfers.pulls.get_mut(&(peer, offer))?;
        let repair = pull
            .repairs
            .front_mut()
            .filter(|it| it.left.start as u64 == start && bytes.len() <= it.left.len())?;
        // The damaged bytes may still be on their way to a GPU.
        std::mem::take(&mut pull.pipeline).finish_writing(&pull.into);
        pull.into.write_at(repair.left.start, bytes);
        repair.of_patches.add(bytes);
        repair.left.start += bytes.len();
        self.links.entry(peer).recovery.outage = None;
        if let Some(repair) = pull.repairs.pop_front_if(|repair| repair.left.is_empty()) {
            if repair.of_patches == repair.claimed {
                self.note_damage(peer, repair.origin);
            }
            self.finish_pull_if_whole(peer, offer);
        }
        Some(())
    }
}
