//! RDMA devices, through a libibverbs that is loaded at run time.
//!
//! Each object keeps alive what it was made from, so they are destroyed in a legal order. The library
//! is thread-safe, and so is everything here.

mod benchmark;
mod datagrams;
mod ffi;
mod library;
mod manager;
mod queues;
mod region;
mod sysfs;
mod work;

use std::ffi::CStr;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard};
use std::{io, mem};

use zerocopy::transmute;

pub use self::benchmark::Limits;
pub use self::datagrams::{AddressHandle, DatagramPair, GRH_BYTES, Recipient};
use self::ffi::*;
use self::library::Library;
pub use self::manager::{CmId, ConnectParams};
pub use self::region::{Region, Rights};
use self::sysfs::DeviceFiles;
pub use self::sysfs::{is_meant_for_rdma, port_names};

/// A subnet manager leaves a hole in a port's table where it removes a partition.
const LONGEST_PARTITION_GAP: u16 = 4;
/// The bit of a partition key that makes its holder a full member.
pub const FULL_MEMBER: u16 = 0x8000;
pub use self::queues::{AddressVector, Destination, Ece, QueuePair, Queues};
pub use self::work::{Completion, MAX_CHAIN, Opcode, Sge, Work};

/// An open device and its protection domain.
pub struct Device {
    library: &'static Library,
    context: *mut ibv_context,
    domain: Opaque,
    attributes: ibv_device_attr,
    name: String,
    is_iwarp: bool,
    is_software: bool,
    /// Its entry in sysfs, which goes at the start of a removal.
    entry: Option<PathBuf>,
    events: Mutex<Events>,
    unsupported: region::Unsupported,
}

/// The state that a device's asynchronous events add up to.
#[derive(Default)]
struct Events {
    failed: bool,
    ports_down: Vec<u8>,
    ports_have_changed: bool,
}

// SAFETY: libibverbs objects may be used from any thread, and from several at once.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

/// A port that is up.
#[derive(Clone, Default)]
pub struct PortAttributes {
    pub number: u8,
    pub ethernet: bool,
    /// Its IP addresses then stand in for GIDs.
    pub iwarp: bool,
    pub lid: u16,
    pub mtu_bytes: u16,
    /// Of one link. Zero if the driver does not say.
    pub megabits: u32,
    /// More than one for a bond.
    pub links: u8,
    /// For RoCE v2, unless the user chooses another.
    pub traffic_class: u8,
    pub needs_grh: bool,
    /// The table's entries that are in use, each with its index.
    pub partition_keys: Vec<(u16, u16)>,
    pub gids: Vec<GidEntry>,
}

#[derive(Clone)]
pub struct GidEntry {
    pub index: u8,
    pub gid: [u8; 16],
    pub roce_v2: bool,
}

/// Whether the host has an RDMA device, and libibverbs could be loaded for it.
pub fn has_library() -> bool {
    Library::get().is_some()
}

/// Whether librdmacm could be loaded, which iWARP needs.
pub fn has_connection_manager() -> bool {
    library::ManagerLibrary::get().is_some()
}

/// Every device that can be opened: InfiniBand, RoCE or iWARP.
pub fn open_devices() -> Vec<Arc<Device>> {
    open_devices_named(|_| true)
}

/// The same, but devices whose names are not wanted are left alone.
pub fn open_devices_named(is_wanted: impl Fn(&str) -> bool) -> Vec<Arc<Device>> {
    let Some(library) = Library::get() else { return Vec::new() };
    let mut count = 0;
    // SAFETY: the list has `count` devices, and open ones outlive it.
    unsafe {
        let list = (library.ibv_get_device_list)(&mut count);
        if list.is_null() {
            return Vec::new();
        }
        let devices =
            (0..count as usize).filter_map(|index| Device::open(library, *list.add(index), &is_wanted));
        let devices = devices.map(Arc::new).collect();
        (library.ibv_free_device_list)(list);
        devices
    }
}

impl Device {
    /// # Safety
    /// `device` must be an entry of a list that has not been freed.
    unsafe fn open(
        library: &'static Library,
        device: *mut ibv_device,
        is_wanted: impl Fn(&str) -> bool,
    ) -> Option<Self> {
        // SAFETY: the entry is valid, its names are terminated, and the attributes are plain integers.
        unsafe {
            let is_iwarp = (*device).transport_type == IBV_TRANSPORT_IWARP;
            if !is_iwarp && (*device).transport_type != IBV_TRANSPORT_IB {
                return None;
            }
            let name = CStr::from_ptr((*device).name.as_ptr()).to_string_lossy().into_owned();
            is_wanted(&name).then_some(())?;
            let entry = CStr::from_ptr((*device).dev_path.as_ptr()).to_str().ok().map(PathBuf::from);
            let entry = entry.filter(|entry| entry.exists());
            let context = created((library.ibv_open_device)(device)).ok()?;
            let domain = (library.ibv_alloc_pd)(context);
            let mut device = Self {
                library,
                context,
                domain,
                attributes: mem::zeroed(),
                is_software: DeviceFiles::of(&name).is_software(),
                name,
                is_iwarp,
                entry,
                events: Mutex::default(),
                unsupported: Default::default(),
            };
            rustix::io::ioctl_fionbio(BorrowedFd::borrow_raw((*context).async_fd), true).ok()?;
            check((library.ibv_query_device)(context, &mut device.attributes)).ok()?;
            (!domain.is_null()).then_some(device)
        }
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn is_iwarp(&self) -> bool {
        self.is_iwarp
    }

    /// How many receives a shared queue can hold. Zero if it has no such queues, or none that iWARP can rely on.
    pub fn max_shared_receives(&self) -> usize {
        let has_queues = !self.is_iwarp && self.attributes.max_srq > 0;
        if has_queues { self.attributes.max_srq_wr.max(0) as usize } else { 0 }
    }

    /// For all processes together.
    pub fn max_queue_pairs(&self) -> u32 {
        self.attributes.max_qp.max(0) as u32
    }

    /// How many reads one queue pair can have in flight, in either role.
    pub fn max_reads(&self) -> u8 {
        self.attributes.max_qp_rd_atom.min(self.attributes.max_qp_init_rd_atom).clamp(0, 255) as u8
    }

    /// Whether it has failed for good, or is being removed. Not every driver announces that.
    pub fn is_removed(&self) -> bool {
        self.events().failed
            || self.entry.as_ref().is_some_and(|entry| entry.try_exists().is_ok_and(|is| !is))
    }

    fn events(&self) -> MutexGuard<'_, Events> {
        let mut events = self.events.lock().expect("no thread panics with the lock");
        // SAFETY: an event is plain data, and each is acknowledged at once, so that nothing waits for it.
        unsafe {
            let mut event: ibv_async_event = mem::zeroed();
            while (self.library.ibv_get_async_event)(self.context, &mut event) == 0 {
                events.ports_have_changed |= matches!(
                    event.event_type,
                    IBV_EVENT_PORT_ACTIVE
                        | IBV_EVENT_LID_CHANGE
                        | IBV_EVENT_PKEY_CHANGE
                        | IBV_EVENT_GID_CHANGE
                );
                match event.event_type {
                    // A queue that has failed never recovers, so the device is opened anew, as after a removal.
                    IBV_EVENT_DEVICE_FATAL | IBV_EVENT_CQ_ERR | IBV_EVENT_SRQ_ERR => events.failed = true,
                    IBV_EVENT_PORT_ERR => events.ports_down.push(event.port_num as u8),
                    IBV_EVENT_PORT_ACTIVE => events.ports_down.retain(|&down| down != event.port_num as u8),
                    _ => {}
                }
                (self.library.ibv_ack_async_event)(&mut event);
            }
        }
        events
    }

    /// Fails if the device has announced that it, or that port, is out of action. It never blocks.
    pub fn check_port(&self, port: u8) -> io::Result<()> {
        let events = self.events();
        match (events.failed, events.ports_down.contains(&port)) {
            (true, _) => Err(io::Error::other("the device has failed or was removed")),
            (_, true) => Err(io::Error::other("the port is down")),
            _ => Ok(()),
        }
    }

    /// Whether, since the last call, a port has come up or has got another address. It asks no firmware.
    pub fn take_port_change(&self) -> bool {
        mem::take(&mut self.events().ports_have_changed)
    }

    /// If the user has chosen a `partition`, each port's table is searched to its end for that.
    pub fn active_ports(&self, partition: Option<u16>) -> impl Iterator<Item = PortAttributes> {
        (1..=self.attributes.phys_port_cnt).filter_map(move |number| self.port(number, partition))
    }

    fn port(&self, number: u8, partition: Option<u16>) -> Option<PortAttributes> {
        // SAFETY: the attributes are plain integers, and this version of the call fills no more of them.
        let port = unsafe {
            let mut port: ibv_port_attr = mem::zeroed();
            check((self.library.ibv_query_port)(self.context, number, &mut port)).ok()?;
            port
        };
        if port.state != IBV_PORT_ACTIVE {
            return None;
        }
        let ethernet = port.link_layer == IBV_LINK_LAYER_ETHERNET;
        // InfiniBand uses only its first GID; RoCE has one for each address and version.
        let gids = (0..=u8::MAX).take(if ethernet { port.gid_tbl_len as usize } else { 1 });
        let (partition_keys, gids) = if self.is_iwarp {
            (vec![(0, u16::MAX)], Some(self.addresses()).filter(|addresses| !addresses.is_empty())?)
        } else {
            let keys = partitions(port.pkey_tbl_len, partition, |index| self.partition_key(number, index));
            (keys, gids.filter_map(|index| self.gid(number, index)).collect())
        };
        let (files, is_roce) = (DeviceFiles::of(&self.name), ethernet && !self.is_iwarp);
        let bonded = gids.first().filter(|_| is_roce).and_then(|gid| files.bonded_links(number, gid.index));
        Some(PortAttributes {
            number,
            ethernet,
            iwarp: self.is_iwarp,
            lid: port.lid,
            mtu_bytes: 128 << port.active_mtu.clamp(1, 5),
            megabits: files.megabits(number).unwrap_or(0),
            links: bonded.unwrap_or(1),
            traffic_class: if is_roce { files.roce_traffic_class(number) } else { 0 },
            needs_grh: port.flags & IBV_QPF_GRH_REQUIRED != 0,
            partition_keys,
            gids,
        })
    }

    /// The IP addresses of an iWARP device, in the form of GIDs. Empty without librdmacm.
    pub fn addresses(&self) -> Vec<GidEntry> {
        let interfaces = crate::interfaces::live_interfaces().unwrap_or_default();
        let as_gid = |address| match address {
            IpAddr::V4(address) => Some(address.to_ipv6_mapped()),
            IpAddr::V6(address) => Some(address).filter(|address| !address.is_unicast_link_local()),
        };
        let addresses =
            interfaces.iter().map(|interface| interface.address).filter(|address| !address.is_loopback());
        let own = addresses.filter(|address| CmId::device_at(*address).as_ref() == Some(&self.name));
        let entry =
            |(gid, index): (std::net::Ipv6Addr, u8)| GidEntry { index, gid: gid.octets(), roce_v2: true };
        own.filter_map(as_gid).zip(0..=u8::MAX).map(entry).collect()
    }

    fn partition_key(&self, port: u8, index: u16) -> Option<u16> {
        let mut key = 0;
        // SAFETY: the call writes one key.
        check(unsafe { (self.library.ibv_query_pkey)(self.context, port, index.into(), &mut key) }).ok()?;
        Some(u16::from_be(key)).filter(|key| key & !FULL_MEMBER != 0)
    }

    fn gid(&self, port: u8, index: u8) -> Option<GidEntry> {
        let mut gid = [0; 2];
        // SAFETY: the call writes one GID.
        check(unsafe { (self.library.ibv_query_gid)(self.context, port, index.into(), &mut gid) }).ok()?;
        let gid: [u8; 16] = transmute!(gid);
        // mlx4 fills unused entries with a bare link-local prefix.
        if gid[8..] == [0; 8] {
            return None;
        }
        Some(GidEntry { index, gid, roce_v2: DeviceFiles::of(&self.name).is_roce_v2(port, index) })
    }

    /// Whether a forked child gets its own copy of registered pages, rather than a hole.
    pub fn pins_survive_fork(&self) -> bool {
        library::PINS_SURVIVE_FORK.load(std::sync::atomic::Ordering::Relaxed)
    }
}

/// The entries in use of a table of partition keys. Each one that is read costs a firmware command, and nearly all
/// are empty. So the search ends at a long gap, once it has a key that will serve.
fn partitions(length: u16, chosen: Option<u16>, key_at: impl Fn(u16) -> Option<u16>) -> Vec<(u16, u16)> {
    let serves =
        |&(_, key): &(u16, u16)| key | FULL_MEMBER == chosen.map_or(key, |chosen| chosen | FULL_MEMBER);
    let mut found: Vec<(u16, u16)> = Vec::new();
    for index in 0..length {
        if found.last().is_some_and(|(last, _)| index - last > LONGEST_PARTITION_GAP)
            && found.iter().any(serves)
        {
            break;
        }
        found.extend(key_at(index).map(|key| (index, key)));
    }
    found
}

/// Readable while the device has an event that no call has yet looked at.
impl AsFd for Device {
    fn as_fd(&self) -> BorrowedFd<'_> {
        // SAFETY: the context and its descriptor live as long as `self`.
        unsafe { BorrowedFd::borrow_raw((*self.context).async_fd) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: everything made from the device holds it, and so is gone.
        unsafe {
            if !self.domain.is_null() {
                (self.library.ibv_dealloc_pd)(self.domain);
            }
            (self.library.ibv_close_device)(self.context);
        }
    }
}

/// Calls return an error number, or in older drivers -1 with `errno` set.
fn check(status: i32) -> io::Result<()> {
    match status {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(status)),
        _ => Err(io::Error::last_os_error()),
    }
}

fn created<T>(object: *mut T) -> io::Result<*mut T> {
    if object.is_null() { Err(io::Error::last_os_error()) } else { Ok(object) }
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;

    use super::*;

    #[test]
    fn a_partition_table_is_read_only_as_far_as_is_needed() {
        let search = |table: &[(u16, u16)], chosen| {
            let reads = Cell::new(0);
            let found = partitions(128, chosen, |index| {
                reads.set(reads.get() + 1);
                table.iter().find(|entry| entry.0 == index).map(|entry| entry.1)
            });
            (found.len(), reads.get())
        };
        assert_eq!(search(&[(0, 0xffff)], None), (1, 5));
        assert_eq!(search(&[(0, 0xffff), (3, 0x8002), (90, 0x8003)], None), (2, 8));
        assert_eq!(search(&[(0, 0xffff), (90, 0x8003)], Some(3)), (2, 95));
        assert_eq!(search(&[(0, 0x7fff), (127, 0x8003)], None), (2, 128), "two limited members cannot talk");
    }
}
