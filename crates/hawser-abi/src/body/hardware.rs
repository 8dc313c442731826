//! Splitting communicators by the hardware that their processes are bound to (MPI 5.0, section 7.4.2).

use std::ffi::c_int;

use hawser_core::CommId;
use hawser_core::runtime::lock;
use hawser_proto::{Result, error};
use hawser_sys::hardware::Part;

use crate::abi::Abi;
use crate::body::comm::{accept_hints, adopt, comm_size};
use crate::body::info::{Info, InfoId};
use crate::body::session::process_set;

/// The standard's examples name hardware as hwloc does, and so do programs.
const PROVIDER: &str = "hwloc://";

/// A process that is not confined to one such part gets `None`.
fn split(comm: CommId, part: Option<Part>, key: c_int) -> Result<Option<CommId>> {
    lock()?.split_comm_on_host(comm, part.and_then(Part::enclosing).as_deref().map(str::as_bytes), key)
}

/// Splits by the largest part that does not hold every process.
fn split_unguided(comm: CommId, key: c_int, info: Option<InfoId>) -> Result<Option<CommId>> {
    for part in Part::ALL {
        match split(comm, Some(part), key)? {
            Some(child) if comm_size(child)? == comm_size(comm)? => lock()?.free_comm(child)?,
            child => {
                if let Some(info) = info.filter(|_| child.is_some()) {
                    Info::amend(info, "mpi_hw_resource_type", format!("{PROVIDER}{}", part.name()));
                }
                return Ok(child);
            }
        }
    }
    Ok(None)
}

fn part_called(name: &[u8]) -> Option<Part> {
    let name = String::from_utf8_lossy(name).trim().to_lowercase();
    match name.trim_start_matches(PROVIDER) {
        "mpi_shared_memory" | "node" => Some(Part::Machine),
        "socket" => Some(Part::Package),
        "numa" => Some(Part::NumaNode),
        "hwthread" => Some(Part::Thread),
        name => Part::ALL.into_iter().find(|part| part.name().eq_ignore_ascii_case(name)),
    }
}

pub fn comm_split_type<A: Abi>(
    comm: CommId,
    kind: c_int,
    key: c_int,
    info: Option<InfoId>,
) -> Result<Option<CommId>> {
    let hints = Info::of(info)?;
    let child = if kind == A::UNDEFINED {
        split(comm, None, key)?
    } else if kind == A::COMM_TYPE_SHARED {
        split(comm, Some(Part::Machine), key)?
    } else if kind == A::COMM_TYPE_HW_UNGUIDED {
        split_unguided(comm, key, info)?
    } else if let Some(name) = hints.get(b"mpi_pset_name").filter(|_| kind == A::COMM_TYPE_RESOURCE_GUIDED) {
        let mut mpi = lock()?;
        match process_set(name) {
            Ok(CommId::SELF) => {
                let label = format!("rank {}", mpi.comms.rank(comm)?);
                mpi.split_comm_on_host(comm, Some(label.as_bytes()), key)?
            }
            Ok(_) => mpi.split_comm_by_job(comm, key)?,
            Err(_) => mpi.split_comm_on_host(comm, None, key)?,
        }
    } else if kind == A::COMM_TYPE_HW_GUIDED || kind == A::COMM_TYPE_RESOURCE_GUIDED {
        split(comm, hints.get(b"mpi_hw_resource_type").and_then(part_called), key)?
    } else {
        let found = A::OWN_SPLIT_TYPES.iter().find(|(known, _)| *known == kind);
        let (_, part) = found
            .ok_or_else(|| error!(Arg, "split_type is {kind}, which is not an MPI_COMM_TYPE_ constant"))?;
        // As in Open MPI, the processes of a host that are bound to no one part belong together.
        let label = part.enclosing().unwrap_or_default();
        lock()?.split_comm_on_host(comm, Some(label.as_bytes()), key)?
    };
    adopt(comm, child).map(|child| accept_hints(child, &hints).and(Ok(child))).transpose()
}

pub fn get_hw_resource_info() -> Result<InfoId> {
    let mut info = Info::default();
    for part in Part::ALL {
        info.set(format!("{PROVIDER}{}", part.name()), part.enclosing().is_some().to_string());
    }
    Ok(info.publish())
}
