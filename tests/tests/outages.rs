//! The launcher outlives its ssh connections and the network under them. Hosts are network namespaces.

use hawser_tests::{Abi, Cluster, compile};

const GROUP: &str = "the launcher under network faults";

#[test]
fn a_healthy_job_is_silent_and_its_interface_options_reach_every_host() {
    let Some(cluster) = Cluster::new(GROUP, 3).map(Cluster::with_docker0) else { return };
    let outcome = cluster.mpirun(1).arg(compile("launch/hello", Abi::Standard)).run();
    assert_eq!(outcome.sorted_lines(), [0, 1, 2].map(|rank| format!("{rank} of 3, sum 3, on Hawser")));

    let options = ["--mca", "btl_tcp_if_include", "data0,10.77.2.0/24", "--mca", "btl_tcp_if_exclude", "lo"];
    let script = "echo $(hostname) $OMPI_MCA_btl_tcp_if_include $OMPI_MCA_btl_tcp_if_exclude";
    let outcome = cluster.mpirun(1).args(options).args(["sh", "-c", script]).run();
    assert_eq!(outcome.sorted_lines(), [0, 1, 2].map(|host| format!("node{host} data0,10.77.2.0/24 lo")));
}
