//! What the program of `hawser selftest` needs beyond MPI to provoke a failover. Peers are ranks of the world.

use std::ffi::c_int;

use hawser_core::runtime;
use hawser_proto::Peer;

#[unsafe(no_mangle)]
extern "C" fn hawser_fail_path(rank: c_int) {
    if let (Ok(mut mpi), Ok(rank)) = (runtime::lock(), rank.try_into())
        && rank < mpi.transports().world_size()
        && let Some(network) = mpi.transports().network()
    {
        network.fail_path(Peer(rank));
    }
}

#[unsafe(no_mangle)]
extern "C" fn hawser_end_failures() {
    if let Ok(mut mpi) = runtime::lock()
        && let Some(network) = mpi.transports().network()
    {
        network.end_failures();
    }
}

/// Stores the name of the network path to `rank`, or an empty one if there is none.
///
/// # Safety
/// `name` has `room` bytes, and at least one.
#[unsafe(no_mangle)]
unsafe extern "C" fn hawser_name_path(rank: c_int, name: *mut u8, room: usize) {
    let text = runtime::lock().ok().and_then(|mut mpi| {
        let rank = rank.try_into().ok().filter(|rank| *rank < mpi.transports().world_size())?;
        let (device, transport) = mpi.transports().network()?.path_to(Peer(rank))?;
        Some(if transport == "tcp" { format!("{device} (TCP)") } else { device.into() })
    });
    let text = text.unwrap_or_default();
    let length = text.len().min(room - 1);
    // SAFETY: the text and its terminator fit in the caller's room.
    unsafe {
        name.copy_from_nonoverlapping(text.as_ptr(), length);
        name.add(length).write(0);
    }
}
