//! Which RDMA ports and TCP interfaces the user allows, in our words or in Open MPI's and UCX's.
//!
//! A list limits RDMA to the ports that it names. It limits TCP only if it names an interface, so that
//! naming ports leaves TCP for failover.

use std::net::IpAddr;

use ipnet::IpNet;

/// Names of ports (`mlx5_0:1`), devices (`mlx5_0`) or interfaces, and subnets; after a `^`, those to leave out.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct DeviceList {
    excludes: bool,
    words: Vec<String>,
}

impl DeviceList {
    pub(crate) fn parse(text: &str) -> Self {
        let text = text.trim();
        let words = text
            .split([',', ';', ' ', '\t', '^'])
            .filter(|word| !word.is_empty() && !word.eq_ignore_ascii_case("all"));
        Self { excludes: text.starts_with('^'), words: words.map(String::from).collect() }
    }

    fn names(&self, device: &Device<'_>) -> bool {
        self.words.iter().any(|word| device.answers_to(word))
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Device<'a> {
    /// As in `mlx5_0:1`.
    Port(&'a str),
    Interface(&'a str, IpAddr),
}

impl Device<'_> {
    fn answers_to(&self, word: &str) -> bool {
        match *self {
            Self::Port(name) => {
                name.eq_ignore_ascii_case(word)
                    || name.split_once(':').is_some_and(|(device, _)| device.eq_ignore_ascii_case(word))
            }
            Self::Interface(name, address) => {
                name.eq_ignore_ascii_case(word)
                    || word.parse() == Ok(address)
                    || word.parse::<IpNet>().is_ok_and(|subnet| subnet.contains(&address))
            }
        }
    }

    fn is_port(&self) -> bool {
        matches!(self, Self::Port(_))
    }

    /// Loopback leads to no other host, so allowing only that cannot be what the user wants between hosts.
    fn is_useful_interface(&self) -> bool {
        matches!(self, Self::Interface(_, address) if !address.is_loopback())
    }
}

#[derive(Clone, Debug)]
struct Rule {
    variable: &'static str,
    list: DeviceList,
    covers_ports: bool,
}

#[derive(Clone, Debug, Default)]
pub struct DeviceChoice(Vec<Rule>);

impl DeviceChoice {
    /// From each list's variable and text.
    pub(super) fn new(lists: Vec<(&'static str, String)>) -> Self {
        let rule = |(variable, text): (&'static str, String)| Rule {
            variable,
            list: DeviceList::parse(&text),
            covers_ports: !variable.contains("btl_tcp"),
        };
        Self(lists.into_iter().map(rule).filter(|rule| !rule.list.words.is_empty()).collect())
    }

    /// Restricts RDMA to this one port, provided that it is up.
    pub fn keep_to_port(&mut self, port: &str) {
        let list = DeviceList { excludes: false, words: vec![port.into()] };
        self.0.push(Rule { variable: "the port under test", list, covers_ports: true });
    }

    /// The names of the variables that restrict the RDMA ports.
    pub fn lists_of_ports(&self) -> Vec<&'static str> {
        self.0.iter().filter(|rule| rule.covers_ports).map(|rule| rule.variable).collect()
    }

    /// Whether each of a host's live devices may be used, and a notice for each list that could not be obeyed.
    pub fn apply(&self, devices: &[Device<'_>]) -> (Vec<bool>, Vec<String>) {
        let (mut allowed, mut notices) = (vec![true; devices.len()], Vec::new());
        for Rule { variable, list, covers_ports } in &self.0 {
            let covered = |device: &Device<'_>| *covers_ports || !device.is_port();
            if !list.excludes && !devices.iter().any(|device| covered(device) && list.names(device)) {
                notices.push(format!(
                    "{variable} names no device that is up ({:?}), so it is ignored",
                    list.words.join(",")
                ));
                continue;
            }
            let keeps = |device: &Device<'_>| list.names(device) != list.excludes;
            let limits_tcp = devices
                .iter()
                .zip(&allowed)
                .any(|(device, &so_far)| so_far && device.is_useful_interface() && keeps(device));
            for (device, allowed) in devices.iter().zip(&mut allowed) {
                *allowed &= keeps(device) || !if device.is_port() { *covers_ports } else { limits_tcp };
            }
        }
        (allowed, notices)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The names of the devices that remain of a typical host's, and the notices.
    fn chosen(ours: &str, variables: &[(&str, &str)]) -> (String, Vec<String>) {
        let interface = |name, address: &str| Device::Interface(name, address.parse().unwrap());
        let devices = [
            Device::Port("mlx5_0:1"),
            Device::Port("mlx5_1:1"),
            interface("lo", "127.0.0.1"),
            interface("eth0", "10.0.0.5"),
            interface("ib0", "10.1.0.5"),
        ];
        let variables = [("HAWSER_DEVICES", ours)].into_iter().chain(variables.iter().copied());
        let variables = Vec::from_iter(variables.map(|(name, value)| format!("{name}={value}")));
        let sources = crate::settings::tests::sources(&Vec::from_iter(variables.iter().map(String::as_str)));
        let (allowed, notices) = sources.device_choice().apply(&devices);
        let names = devices
            .iter()
            .zip(allowed)
            .filter(|(_, allowed)| *allowed)
            .map(|(Device::Port(name) | Device::Interface(name, _), _)| *name);
        (names.collect::<Vec<_>>().join(" "), notices)
    }

    const EVERYTHING: &str = "mlx5_0:1 mlx5_1:1 lo eth0 ib0";

    #[test]
    fn naming_ports_leaves_tcp_for_failover_and_naming_only_interfaces_leaves_no_rdma() {
        assert_eq!(chosen("", &[("UCX_NET_DEVICES", "mlx5_1:1")]), ("mlx5_1:1 lo eth0 ib0".into(), vec![]));
        assert_eq!(chosen(" MLX5_0 , ib0\r", &[("UCX_NET_DEVICES", "mlx5_1:1")]).0, "mlx5_0:1 ib0");
        assert_eq!(chosen("eth0", &[]).0, "eth0");
        assert_eq!(chosen("^mlx5_0:1,10.0.0.0/24", &[]).0, "mlx5_1:1 lo ib0");
        assert_eq!(chosen("all", &[("UCX_NET_DEVICES", "all")]), (EVERYTHING.into(), vec![]));
    }

    #[test]
    fn open_mpis_tcp_lists_limit_only_tcp_and_never_to_nothing() {
        assert_eq!(chosen("", &[("OMPI_MCA_btl_tcp_if_include", "10.1.0.0/16")]).0, "mlx5_0:1 mlx5_1:1 ib0");
        assert_eq!(
            chosen("", &[("OMPI_MCA_btl_tcp_if_exclude", "lo,docker0,ib0")]).0,
            "mlx5_0:1 mlx5_1:1 eth0"
        );
        assert_eq!(chosen("", &[("OMPI_MCA_btl_tcp_if_include", "lo")]), (EVERYTHING.into(), vec![]));
    }

    #[test]
    fn openibs_lists_count_only_where_openib_would_carry_the_traffic() {
        let excluded = ("OMPI_MCA_btl_openib_if_exclude", "mlx5_0");
        assert_eq!(chosen("", &[excluded]).0, "mlx5_1:1 lo eth0 ib0");
        assert_eq!(chosen("", &[("OMPI_MCA_btl_openib_if_include", "mlx5_0:1")]).0, "mlx5_0:1 lo eth0 ib0");
        for other in [("OMPI_MCA_btl", "^openib"), ("OMPI_MCA_pml", "ucx")] {
            assert_eq!(chosen("", &[excluded, other]).0, EVERYTHING);
        }
    }

    #[test]
    fn a_list_of_absent_devices_costs_a_notice_and_not_the_job() {
        let notice = "UCX_NET_DEVICES names no device that is up (\"mlx4_0:1\"), so it is ignored";
        assert_eq!(chosen("", &[("UCX_NET_DEVICES", "mlx4_0:1")]), (EVERYTHING.into(), vec![notice.into()]));
    }
}
