//! This host's IP addresses. They are read from the kernel itself, because `getifaddrs` calls `malloc`.

use std::io;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The kernel makes no datagram of a list longer.
const DATAGRAM_BYTES: usize = 32 << 10;
const LINK_HEAD_BYTES: usize = 16;
const ADDRESS_HEAD_BYTES: usize = 8;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    pub name: String,
    pub address: IpAddr,
    pub prefix_bits: u8,
}

/// The kernel's `struct nlmsghdr`.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    length: u32,
    kind: u16,
    flags: u16,
    _sequence_and_port: [u32; 2],
}

/// One entry for each address of each interface that is up and has a carrier.
pub fn live_interfaces() -> io::Result<Vec<Interface>> {
    let (live, mut names, mut found) = ((libc::IFF_UP | libc::IFF_RUNNING) as u32, Vec::new(), Vec::new());
    for_each_entry(libc::RTM_GETLINK, LINK_HEAD_BYTES, |head, attributes| {
        let ([_, index, flags], _) = <[u32; 3]>::read_from_prefix(head).ok()?;
        (flags & live == live).then_some(())?;
        names.push((index, text(attribute(attributes, libc::IFLA_IFNAME)?)));
        Some(())
    })?;
    for_each_entry(libc::RTM_GETADDR, ADDRESS_HEAD_BYTES, |head, attributes| {
        let ([_, index], _) = <[u32; 2]>::read_from_prefix(head).ok()?;
        let (_, name) = names.iter().find(|(live, _)| *live == index)?;
        // On a point-to-point link the second is the far end's.
        let bytes = attribute(attributes, libc::IFA_LOCAL).or(attribute(attributes, libc::IFA_ADDRESS))?;
        let address = match i32::from(head[0]) {
            libc::AF_INET => IpAddr::from(<[u8; 4]>::try_from(bytes).ok()?),
            libc::AF_INET6 => IpAddr::from(<[u8; 16]>::try_from(bytes).ok()?),
            _ => return None,
        };
        let name = attribute(attributes, libc::IFA_LABEL).map_or_else(|| name.clone(), text);
        found.push(Interface { name, address, prefix_bits: head[1] });
        Some(())
    })?;
    Ok(found)
}

/// Readable once an interface or an address has changed. Listing them makes some drivers ask their firmware.
pub struct InterfaceEvents(OwnedFd);

impl InterfaceEvents {
    pub fn subscribe() -> io::Result<Self> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let socket = rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?;
        let groups = libc::RTMGRP_LINK | libc::RTMGRP_IPV4_IFADDR | libc::RTMGRP_IPV6_IFADDR;
        rustix::net::bind(&socket, &SocketAddrNetlink::new(0, groups as u32))?;
        crate::streams::avoid_standard_numbers(socket).map(Self)
    }

    /// Whether there has been any since the last call.
    pub fn take(&self) -> bool {
        // The error stands for events that found no room.
        let take_one =
            || matches!(rustix::net::recv(&self.0, &mut [0], RecvFlags::empty()), Ok(_) | Err(Errno::NOBUFS));
        std::iter::repeat_with(take_one).take_while(|took| *took).count() > 0
    }
}

impl AsFd for InterfaceEvents {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// Asks for a list, and passes on the fixed part and the attributes of each entry.
fn for_each_entry(
    request: u16,
    head_bytes: usize,
    mut visit: impl FnMut(&[u8], &[u8]) -> Option<()>,
) -> io::Result<()> {
    let socket =
        rustix::net::socket_with(AddressFamily::NETLINK, SocketType::RAW, SocketFlags::CLOEXEC, None)?;
    let (length, flags) = ((size_of::<Header>() + head_bytes) as u32, libc::NLM_F_REQUEST | libc::NLM_F_DUMP);
    let header = Header { length, kind: request, flags: flags as u16, _sequence_and_port: [0; 2] };
    rustix::net::send(&socket, &[header.as_bytes(), &vec![0; head_bytes]].concat(), SendFlags::empty())?;
    let mut datagram = vec![0; DATAGRAM_BYTES];
    loop {
        let (filled, _) =
            rustix::io::retry_on_intr(|| rustix::net::recv(&socket, &mut datagram[..], RecvFlags::empty()))?;
        let mut rest = &datagram[..filled];
        while let Ok((Header { length, kind, .. }, _)) = Header::read_from_prefix(rest) {
            let body = rest.get(size_of::<Header>()..length as usize).ok_or(io::ErrorKind::InvalidData)?;
            match i32::from(kind) {
                libc::NLMSG_DONE => return Ok(()),
                libc::NLMSG_ERROR => {
                    let code = i32::read_from_prefix(body).map_or(libc::EIO, |(code, _)| -code);
                    return Err(io::Error::from_raw_os_error(code));
                }
                _ => {
                    _ = body
                        .split_at_checked(head_bytes)
                        .and_then(|(head, attributes)| visit(head, attributes))
                }
            }
            rest = rest.get((length as usize).next_multiple_of(4)..).unwrap_or_default();
        }
    }
}

fn attribute(mut list: &[u8], wanted: u16) -> Option<&[u8]> {
    loop {
        let ([length, kind], _) = <[u16; 2]>::read_from_prefix(list).ok()?;
        let value = list.get(4..length.into())?;
        if kind == wanted {
            return Some(value);
        }
        list = list.get(usize::from(length).next_multiple_of(4)..)?;
    }
}

fn text(terminated: &[u8]) -> String {
    String::from_utf8_lossy(terminated).trim_end_matches('\0').into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_loopback_interface_is_found_with_its_prefix() {
        let loopback = Interface { name: "lo".into(), address: [127, 0, 0, 1].into(), prefix_bits: 8 };
        assert!(live_interfaces().unwrap().contains(&loopback));
    }
}
