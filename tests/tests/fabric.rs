//! `hawser devices`, `doctor` and `perf`, on made-up sysfs trees and between network namespaces.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;

use hawser_tests::{Cluster, Cut, Job, Outcome, Scratch, Slurm, have, prefix, tool};
use serde_json::{Value, json};

const GROUP: &str = "the doctor between namespaces";
const NO_GID: &str = "0000:0000:0000:0000:0000:0000:0000:0000";

/// One host's `/sys` and `/dev`, laid out as its drivers do.
struct Tree(PathBuf);

impl Tree {
    /// From lines of a path and the file's text.
    fn put(&self, folder: &str, lines: &str) -> &Self {
        for (path, text) in lines.lines().filter_map(|line| line.trim_start().split_once(' ')) {
            let path = self.0.join(folder).join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        self
    }

    fn device(&self, name: &str, lines: &str) -> &Self {
        self.put(&format!("sys/class/infiniband/{name}"), lines)
    }

    fn adapter(&self, name: &str, number: u32, interfaces: &[&str]) {
        let slot = format!("sys/devices/pci0000:3a/0000:3a:0{number}.0");
        let (card, link) =
            (format!("{slot}/0000:3b:00.0"), "max_link_width 16\nmax_link_speed 8.0 GT/s PCIe");
        self.put(&slot, link).put(&card, link);
        self.put(&card, "current_link_width 16\ncurrent_link_speed 8.0 GT/s PCIe\nnuma_node 1");
        for (place, interface) in interfaces.iter().enumerate() {
            self.put(&card, &format!("net/{interface}/mtu 1500"));
            self.put(
                &format!("sys/class/net/{interface}"),
                &format!("dev_port {place}\nflags 0x1003\nmtu 1500"),
            );
        }
        self.device(name, "node_type 1: CA");
        symlink(self.0.join(card), self.0.join(format!("sys/class/infiniband/{name}/device"))).unwrap();
        self.put(
            "",
            &format!(
                "sys/class/infiniband_verbs/uverbs{number}/ibdev {name}\ndev/infiniband/uverbs{number} -"
            ),
        );
    }

    /// One InfiniBand adapter of two ports, the second unplugged.
    fn mlx4(root: PathBuf) -> Tree {
        let tree = Tree(root);
        tree.adapter("mlx4_0", 0, &["ib0", "ib1"]);
        tree.device("mlx4_0", "fw_ver 2.42.5000\nboard_id MT_1090120019");
        let both = "link_layer InfiniBand\ngids/1 fe80:0000:0000:0000:0000:0000:0000:0000\npkeys/0 0xffff
            pkeys/1 0x0000\ncounters/symbol_error 12";
        tree.device("mlx4_0/ports/1", both).device("mlx4_0/ports/2", both);
        let up = "state 4: ACTIVE\nphys_state 5: LinkUp\nrate 56 Gb/sec (4X FDR)\nlid 0x1c
            gids/0 fe80:0000:0000:0000:0002:c903:00a1:b2c1";
        let down = "state 1: DOWN\nphys_state 2: Polling\nrate 10 Gb/sec (4X)\nlid 0x0
            gids/0 fe80:0000:0000:0000:0002:c903:00a1:b2c2";
        tree.device("mlx4_0/ports/1", up).device("mlx4_0/ports/2", down);
        tree
    }

    /// Two RoCE devices of one port each.
    fn mlx5(root: PathBuf) -> Tree {
        let tree = Tree(root);
        for number in 0..2 {
            let (name, interface) = (format!("mlx5_{number}"), format!("ens1f{number}"));
            tree.adapter(&name, number, &[&interface]);
            tree.put("sys/class/net", &format!("{interface}/mtu 9000"));
            tree.device(&name, "fw_ver 16.35.2000\nboard_id MT_0000000011");
            let port = format!("{name}/ports/1");
            tree.device(&port, "state 4: ACTIVE\nphys_state 5: LinkUp\nrate 100 Gb/sec (4X EDR)\nlid 0x0");
            tree.device(&port, &format!("link_layer Ethernet\npkeys/0 0xffff\ngids/4 {NO_GID}"));
            let local = "fe80:0000:0000:0000:ba59:9fff:fe1a:0001";
            let mapped = format!("0000:0000:0000:0000:0000:ffff:0a00:0{number}05");
            for (index, gid) in [local, local, &mapped, &mapped].into_iter().enumerate() {
                let kind = ["IB/RoCE v1", "RoCE v2"][index % 2];
                tree.device(&port, &format!("gids/{index} {gid}\ngid_attrs/types/{index} {kind}"));
                tree.device(&port, &format!("gid_attrs/ndevs/{index} {interface}"));
            }
        }
        tree
    }

    /// An Ethernet port that speaks iWARP.
    fn irdma(root: PathBuf) -> Tree {
        let tree = Tree(root);
        tree.adapter("irdma0", 0, &["eno1"]);
        tree.device("irdma0", "node_type 4: RNIC\nfw_ver 0.2");
        let port =
            "state 4: ACTIVE\nphys_state 5: LinkUp\nrate 10 Gb/sec (1X FDR10)\nlink_layer Ethernet\nlid 0x1
            gids/0 3cec:ef10:2a4e:0000:0000:0000:0000:0000";
        tree.device("irdma0/ports/1", port);
        tree
    }

    /// Amazon's adapter, whose link layer the kernel does not name.
    fn efa(root: PathBuf) -> Tree {
        let tree = Tree(root);
        tree.adapter("rdmap0s6", 0, &[]);
        tree.device("rdmap0s6", "node_type 7: unspecified");
        tree.device("rdmap0s6/ports/1", "state 4: ACTIVE\nrate 100 Gb/sec (4X EDR)\nlink_layer Unknown");
        symlink("../../bus/pci/drivers/efa", tree.0.join("sys/class/infiniband/rdmap0s6/device/driver"))
            .unwrap();
        tree
    }

    fn devices(&self) -> Job {
        tool("hawser").args(["devices", "--root"]).arg(&self.0)
    }
}

fn rows(job: Job) -> Vec<String> {
    job.run().healthy().lines().skip(1).map(|row| Vec::from_iter(row.split_whitespace()).join(" ")).collect()
}

/// Each as `ID at PLACE`.
#[track_caller]
fn findings(outcome: &Outcome) -> Vec<String> {
    let report: Value =
        serde_json::from_str(&outcome.stdout).unwrap_or_else(|_| panic!("{}", outcome.stderr));
    let show = |finding: &Value| format!("{} at {}", finding["id"], finding["where"]).replace('"', "");
    let found = Vec::from_iter(report["findings"].as_array().unwrap().iter().map(show));
    assert_eq!((outcome.status, outcome.stderr.as_str()), (i32::from(!found.is_empty()), ""));
    found
}

/// Of three hosts alike, the second has been spoilt.
fn examine(layout: fn(PathBuf) -> Tree, spoil: impl Fn(&Tree)) -> Vec<String> {
    let scratch = Scratch::default();
    spoil(&["a", "b", "c"].map(|host| layout(scratch.path().join(host)))[1]);
    let doctor = tool("hawser").args(["doctor", "a,b", "c", "--json", "--agent"]).arg(scratch.agent());
    findings(&doctor.arg("--root").arg(scratch.path().join("{host}")).run())
}

#[test]
fn devices_lists_the_ports_of_each_driver_with_their_use() {
    let scratch = Scratch::default();
    assert_eq!(
        rows(Tree::mlx4(scratch.path().join("mlx4")).devices()),
        [
            "mlx4_0:1 active 56 Gb/s InfiniBand, LID 28 - ib0 1 2.42.5000 0 fe80::2:c903:a1:b2c1 yes, if it opens",
            "mlx4_0:2 down - InfiniBand - ib1 1 2.42.5000 0 fe80::2:c903:a1:b2c2 no: it has no link",
        ]
    );
    assert_eq!(
        rows(Tree::irdma(scratch.path().join("irdma")).devices()),
        ["irdma0:1 active 10 Gb/s iWARP - eno1 1 0.2 - yes, if it opens"]
    );
    let mlx5 = Tree::mlx5(scratch.path().join("mlx5"));
    let limited = rows(mlx5.devices().env("UCX_NET_DEVICES", "mlx5_1:1"));
    assert_eq!(
        limited[..4],
        [
            "mlx5_0:1 active 100 Gb/s RoCE 4096 ens1f0 1 16.35.2000 0 v1 fe80::ba59:9fff:fe1a:1 no: UCX_NET_DEVICES leaves it out",
            "1 v2 fe80::ba59:9fff:fe1a:1",
            "2 v1 10.0.0.5",
            "3 v2 10.0.0.5",
        ]
    );
    mlx5.device("mlx5_1", "fw_ver 1\x1b[2J");
    let listed: Value = serde_json::from_str(mlx5.devices().arg("--json").run().healthy()).unwrap();
    let port = &listed["ports"][1];
    assert_eq!(
        [&port["name"], &port["used"], &port["firmware"]],
        [&json!("mlx5_1:1"), &json!(true), &json!("1\\u{1b}[2J")]
    );
    assert_eq!(port["gids"][3], json!({"index": 3, "address": "10.0.1.5", "version": "v2"}));
}

#[test]
fn efa_and_unknown_link_layers_are_named_as_such_and_no_provider_is_advised() {
    let scratch = Scratch::default();
    let tree = Tree::efa(scratch.path().into());
    let row = |kind, why| [format!("rdmap0s6:1 active 100 Gb/s {kind} - - 1 - - no: {why}")];
    assert_eq!(
        rows(tree.devices()),
        row("EFA", "EFA adapters have no reliable connections, and no provider of libfabric drives this one")
    );
    fs::remove_file(tree.0.join("sys/class/infiniband/rdmap0s6/device/driver")).unwrap();
    assert_eq!(rows(tree.devices()), row("unknown", "its link layer is not InfiniBand, RoCE or iWARP"));
    assert_eq!(
        examine(Tree::efa, |_| {}),
        ["a", "b", "c"].map(|host| format!("tcp-fallback at {host} rdmap0s6:1"))
    );
}

#[test]
fn doctor_names_a_faster_port_that_a_setting_leaves_out() {
    let scratch = Scratch::default();
    let tree = Tree::mlx5(scratch.path().into());
    tree.device("mlx5_0/ports/1", "rate 25 Gb/sec (1X EDR)");
    let said = |ports| {
        tool("hawser")
            .args(["doctor", "--root"])
            .arg(&tree.0)
            .env("UCX_NET_DEVICES", ports)
            .run()
            .healthy()
            .to_owned()
    };
    assert!(said("mlx5_0:1").contains("UCX_NET_DEVICES leaves out mlx5_1:1, which is faster"));
    assert!(!said("mlx5_1:1").contains("faster"));
}

#[test]
fn healthy_hosts_have_no_finding_despite_spare_ports_old_errors_and_other_firmware() {
    assert_eq!(examine(Tree::mlx4, |tree| _ = tree.device("mlx4_0", "fw_ver 2.40.7000")), [""; 0]);
    assert_eq!(examine(Tree::irdma, |_| {}), [""; 0]);
    let out_of_reach = |tree: &Tree| fs::remove_dir_all(tree.0.join("dev/infiniband")).unwrap();
    assert_eq!(examine(Tree::irdma, out_of_reach), [""; 0]);
    let switch_off = |tree: &Tree| {
        tree.device("mlx5_1/ports/1", "state 1: DOWN\nphys_state 3: Disabled")
            .put("sys/class/net", "ens1f1/flags 0x1002");
    };
    assert_eq!(examine(Tree::mlx5, switch_off), [""; 0]);
}

#[test]
fn each_fault_of_an_infiniband_host_is_found_at_its_port() {
    for (lines, id) in [
        ("ports/1/state 2: INIT", "subnet-manager-down"),
        ("ports/1/state 1: DOWN\nports/1/phys_state 2: Polling", "port-down"),
        ("ports/1/rate 40 Gb/sec (4X QDR)", "link-degraded"),
        ("device/current_link_width 8", "link-degraded"),
    ] {
        assert_eq!(
            examine(Tree::mlx4, |tree| _ = tree.device("mlx4_0", lines)),
            [format!("{id} at b mlx4_0:1")]
        );
    }
}

#[test]
fn each_fault_of_a_roce_host_is_found_at_its_port() {
    let small_mtu = |tree: &Tree| _ = tree.put("sys/class/net", "ens1f1/mtu 1500");
    assert_eq!(examine(Tree::mlx5, small_mtu), ["mtu-mismatch at b mlx5_1:1"]);
    let no_carrier = |tree: &Tree| _ = tree.device("mlx5_1/ports/1", "state 1: DOWN\nphys_state 3: Disabled");
    assert_eq!(examine(Tree::mlx5, no_carrier), ["port-down at b mlx5_1:1"]);
}

#[test]
fn the_first_gap_in_the_driver_chain_is_found() {
    let remove = |tree: &Tree, folder: &str| fs::remove_dir_all(tree.0.join(folder)).unwrap();
    for folder in ["dev", "sys/class/infiniband_verbs"] {
        assert_eq!(examine(Tree::mlx4, |tree| remove(tree, folder)), ["verbs-driver-missing at b mlx4_0:1"]);
    }
    assert_eq!(examine(Tree::mlx4, |tree| remove(tree, "sys/class")), ["tcp-fallback at b"]);
    let no_driver =
        |tree: &Tree| remove(tree.put("sys/bus/pci/devices", "0000:3b:00.0/class 0x020700"), "sys/class");
    assert_eq!(examine(Tree::mlx4, no_driver), ["verbs-driver-missing at b"]);
}

#[test]
fn an_unreachable_host_is_a_finding_beside_those_of_the_others() {
    let scratch = Scratch::default();
    let agent = format!(
        "case $1 in gone) echo 'No route to host' >&2; exit 255;; b) ulimit -n 500;; esac\nexec {:?} \"$@\"",
        scratch.agent()
    );
    let agent = scratch.script("picky", &agent);
    ["a", "b"].into_iter().for_each(|host| _ = Tree::irdma(scratch.path().join(host)));
    let doctor = |hosts| {
        let doctor = tool("hawser").args(["doctor", hosts, "--json", "--agent"]).arg(&agent);
        doctor.arg("--root").arg(scratch.path().join("{host}")).run()
    };
    let outcome = doctor("a,gone,b");
    assert_eq!(findings(&outcome), ["daemon-launch-failed at gone", "open-files-limit at b"]);
    assert!(outcome.stdout.contains("No route to host"));
    doctor("gone").failed(2, &["gone", "No route to host"]);
}

#[test]
fn a_wrong_command_line_ends_with_status_2_and_the_cause() {
    for (line, words) in [
        ("doctor --fast", "--fast"),
        ("doctor --hostfile /no/such/file", "/no/such/file"),
        ("doctor --root /no/such/tree", "has no folder sys"),
        ("devices node0", "node0"),
        ("perf a a", "two different hosts"),
        ("perf a b --seconds nan", "--seconds takes"),
    ] {
        tool("hawser").args(line.split(' ')).run().failed(2, &[words]);
    }
}

fn hawser_in(cluster: &Cluster, line: &str) -> Job {
    cluster.on(0, prefix().join("bin/hawser")).args(line.split(' ')).arg("--agent").arg(cluster.agent())
}

#[test]
fn doctor_names_the_one_interface_whose_link_is_silently_cut() {
    let Some(cluster) = Cluster::new(GROUP, 3).map(Cluster::with_docker0) else { return };
    cluster.cut(1, "data1", Cut::Silent);
    let doctor = hawser_in(&cluster, "doctor node[0-2] --json").env("HAWSER_DEVICES", "^data0");
    assert_eq!(findings(&doctor.deadline(120).run()), ["tcp-wrong-interface at node1 data1"]);
}

#[test]
fn doctor_names_the_one_interface_whose_link_changes_bytes() {
    let Some(cluster) = have(GROUP, &["nft"]).then(|| Cluster::new(GROUP, 3)).flatten() else { return };
    cluster.corrupt(1, "data1", &[800]);
    let doctor = hawser_in(&cluster, "doctor node[0-2] --json").env("HAWSER_DEVICES", "^data0");
    assert_eq!(findings(&doctor.deadline(120).run()), ["link-corruption at node1 data1"]);
}

#[test]
fn perf_measures_every_size_on_the_path_that_a_job_would_take() {
    let Some(cluster) = Cluster::new(GROUP, 2) else { return };
    let scratch = Scratch::default();
    let plot = scratch.path().join("plot.svg");
    let perf = hawser_in(&cluster, "perf node0 node1 --seconds 0.3 --json").arg("--svg").arg(&plot);
    let outcome = perf.env("HAWSER_DEVICES", "data1").run();
    let report: Value = serde_json::from_str(outcome.healthy()).unwrap();
    assert_eq!(
        [&report["path"]["transport"], &report["path"]["devices"]],
        [&json!("TCP"), &json!(["data1"])]
    );
    let sizes = report["sizes"].as_array().unwrap();
    assert_eq!([&sizes[0]["bytes"], &sizes[sizes.len() - 1]["bytes"]], [8, 4 << 20]);
    for size in sizes {
        let [least, median, most, rate] =
            ["min_us", "median_us", "max_us", "gigabits"].map(|key| size[key].as_f64().unwrap());
        assert!(0.0 < least && least <= median && median <= most && rate > 0.0, "{size}");
    }
    assert!(fs::read_to_string(plot).unwrap().contains("node0 to node1, by TCP over data1"));
}

#[test]
fn with_no_host_named_doctor_checks_the_allocation() {
    let Some(slurm) = Slurm::start(GROUP, 2) else { return };
    let outcome = slurm.shell("exec salloc -Q -N2 hawser doctor").env("HAWSER_DEVICES", "data0").run();
    assert!(
        outcome.healthy().contains("Checked 2 hosts; 1 of 1 tests of their links passed"),
        "{}",
        outcome.transcript
    );
}
