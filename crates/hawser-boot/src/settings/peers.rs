//! What users mean by Open MPI's parameters and UCX's variables. Those that are not named here mean nothing.

use super::Sources;
use super::value::{Value, words};

/// Open MPI refuses to start when `OMPI_MCA_pml` names none of its components. The user's own value follows it.
pub const REFUSED_PML: &str = "replaced_by_hawser.";

/// A variable, and the value of a setting that it stands for.
pub(super) type Meaning = (&'static str, String);

/// Settings for which a peer has a variable that takes the same values.
const SYNONYMS: [(&str, &[&str]); 13] = [
    ("HAWSER_FAULT_TOLERANCE", &["OMPI_MCA_mpi_ft_enable"]),
    ("HAWSER_INITIAL_ERRHANDLER", &["OMPI_MCA_mpi_initial_errhandler"]),
    ("HAWSER_GID_INDEX", &["UCX_IB_GID_INDEX", "OMPI_MCA_btl_openib_gid_index"]),
    ("HAWSER_PARTITION", &["UCX_IB_PKEY", "OMPI_MCA_btl_openib_pkey"]),
    ("HAWSER_SERVICE_LEVEL", &["UCX_IB_SL", "OMPI_MCA_btl_openib_ib_service_level"]),
    ("HAWSER_TRAFFIC_CLASS", &["UCX_IB_TRAFFIC_CLASS"]),
    ("HAWSER_RETRY_TIMEOUT", &["OMPI_MCA_btl_openib_ib_timeout"]),
    (
        "HAWSER_RETRY_COUNT",
        &[
            "UCX_RC_MLX5_RETRY_COUNT",
            "UCX_RC_VERBS_RETRY_COUNT",
            "UCX_RC_RETRY_COUNT",
            "OMPI_MCA_btl_openib_ib_retry_count",
        ],
    ),
    ("HAWSER_TCP_PORTS", &["UCX_TCP_PORT_RANGE"]),
    ("HAWSER_GRACE", &["OMPI_MCA_odls_base_sigkill_timeout", "OMPI_MCA_orte_odls_base_sigkill_timeout"]),
    (
        "HAWSER_FAIL_FAST",
        &[
            "OMPI_MCA_orte_abort_on_non_zero_status",
            "OMPI_MCA_prte_abort_on_non_zero_status",
            "OMPI_MCA_state_base_error_non_zero_exit",
        ],
    ),
    ("HAWSER_AGENT", &["OMPI_MCA_plm_rsh_agent", "OMPI_MCA_plm_ssh_agent", "OMPI_MCA_orte_rsh_agent"]),
    ("HAWSER_FAN_OUT", &["OMPI_MCA_routed_radix"]),
];

const VERBOSITIES: [&str; 5] = [
    "OMPI_MCA_pml_ucx_verbose",
    "OMPI_MCA_pml_base_verbose",
    "OMPI_MCA_btl_base_verbose",
    "OMPI_MCA_opal_common_ucx_verbose",
    "OMPI_MCA_btl_openib_verbose",
];
const TALKATIVE_LOG_LEVELS: [&str; 8] = ["info", "debug", "trace", "req", "data", "async", "func", "poll"];
const UCX_SHARED: [&str; 8] = ["sm", "shm", "mm", "posix", "sysv", "cma", "knem", "xpmem"];
const OPEN_MPI_SHARED: [&str; 3] = ["vader", "sm", "smcuda"];
const OPEN_MPI_RDMA: [&str; 4] = ["openib", "uct", "ofi", "usnic"];

/// A list of components: those to use, or after a `^` those to leave out.
struct Selection {
    excludes: bool,
    names: Vec<String>,
}

impl Selection {
    fn has(&self, names: &[&str]) -> bool {
        self.names.iter().any(|name| names.contains(&name.as_str()))
    }

    fn allows(&self, name: &str) -> bool {
        self.has(&[name]) != self.excludes
    }
}

impl Sources {
    /// The values that the peers' variables imply for `setting`, in order of precedence.
    pub(super) fn meanings(&self, setting: &str) -> Vec<Meaning> {
        let synonyms = SYNONYMS.iter().filter(|(ours, _)| *ours == setting).flat_map(|(_, theirs)| *theirs);
        let mut meanings =
            Vec::from_iter(synonyms.filter_map(|&name| Some((name, self.variable(name)?.into()))));
        match setting {
            "HAWSER_REPORT" => meanings.extend(self.verbosity().map(|name| (name, "1".into()))),
            "HAWSER_TRANSPORTS" => {
                meanings.extend(self.ucx_transports().into_iter().chain(self.btl_transports()))
            }
            "HAWSER_SINGLE_COPY" => meanings.extend(self.ban_on_single_copy().map(|name| (name, "0".into()))),
            "HAWSER_DEVICES" => meanings.extend(self.device_lists()),
            "HAWSER_RETRY_TIMEOUT" => meanings.extend(
                ["UCX_RC_MLX5_TIMEOUT", "UCX_RC_VERBS_TIMEOUT", "UCX_RC_TIMEOUT"]
                    .into_iter()
                    .filter_map(|name| Some((name, timeout_power(self.variable(name)?)?.to_string()))),
            ),
            "HAWSER_TCP_PORTS" => meanings.extend(self.btl_ports()),
            "HAWSER_FAN_OUT" => meanings.extend(
                ["OMPI_MCA_plm_rsh_no_tree_spawn", "OMPI_MCA_plm_ssh_no_tree_spawn"]
                    .into_iter()
                    .filter(|name| self.is_on(name))
                    .map(|name| (name, u32::MAX.to_string())),
            ),
            _ => {}
        }
        meanings
    }

    /// Whether a switch or a level is set to anything but off.
    pub fn is_on(&self, name: &str) -> bool {
        self.variable(name).is_some_and(|value| bool::parse(value) != Ok(false) && !value.starts_with('-'))
    }

    fn verbosity(&self) -> Option<&'static str> {
        let logs = self.selection("UCX_LOG_LEVEL").is_some_and(|level| level.has(&TALKATIVE_LOG_LEVELS));
        let mut switches = VERBOSITIES.into_iter().chain(["UCX_PROTO_INFO"]);
        switches.find(|name| self.is_on(name)).or(logs.then_some("UCX_LOG_LEVEL"))
    }

    fn ban_on_single_copy(&self) -> Option<&'static str> {
        let choices = ["OMPI_MCA_btl_vader_single_copy_mechanism", "OMPI_MCA_smsc"];
        choices.into_iter().find(|name| self.selection(name).is_some_and(|choice| !choice.allows("cma")))
    }

    fn selection(&self, name: &str) -> Option<Selection> {
        let text = self.variable(name)?.to_lowercase();
        // UCX has `\\rc` for no aliases, and `ud:aux` for a transport that only connects others.
        let names = words(&text)
            .filter(|word| !word.ends_with(":aux"))
            .map(|word| word.trim_matches(['^', '\\']).into());
        Some(Selection { excludes: text.starts_with('^'), names: names.collect() })
    }

    fn pml_is(&self, name: &str) -> bool {
        self.selection("OMPI_MCA_pml").is_some_and(|pml| !pml.excludes && pml.names == [name])
    }

    fn ucx_transports(&self) -> Option<Meaning> {
        let list = self.selection("UCX_TLS").filter(|list| !self.pml_is("ob1") && !list.has(&["all"]))?;
        let (shm, rdma) = if list.excludes {
            (
                !list.has(&UCX_SHARED[..3]),
                !list.has(&["ib"]) && ["rc", "ud", "dc"].iter().any(|name| list.allows(name)),
            )
        } else {
            let is_rdma =
                |name: &String| ["ib", "rc", "ud", "dc"].iter().any(|family| name.starts_with(family));
            (list.has(&UCX_SHARED), list.names.iter().any(is_rdma))
        };
        transports("UCX_TLS", shm, rdma, list.allows("tcp"))
    }

    /// Users leave out components to silence them, or to let UCX do the work, so only a list to use has a meaning.
    fn btl_transports(&self) -> Option<Meaning> {
        let list = self.selection("OMPI_MCA_btl").filter(|list| !list.excludes && !self.pml_is("ucx"))?;
        transports("OMPI_MCA_btl", list.has(&OPEN_MPI_SHARED), list.has(&OPEN_MPI_RDMA), list.allows("tcp"))
    }

    fn btl_ports(&self) -> Option<Meaning> {
        const LOWEST: &str = "OMPI_MCA_btl_tcp_port_min_v4";
        let number = |name| self.variable(name)?.parse::<u16>().ok();
        let (low, count) = (number(LOWEST)?, number("OMPI_MCA_btl_tcp_port_range_v4").unwrap_or(u16::MAX));
        Some((LOWEST, format!("{low}-{}", low.saturating_add(count.saturating_sub(1)))))
    }

    /// The peers' device lists, in the syntax of `HAWSER_DEVICES`. A device must satisfy all of them.
    pub(super) fn device_lists(&self) -> Vec<Meaning> {
        let openib =
            !self.pml_is("ucx") && self.selection("OMPI_MCA_btl").is_none_or(|list| list.allows("openib"));
        let lists = [
            ("UCX_NET_DEVICES", "", true),
            ("OMPI_MCA_btl_openib_if_include", "", openib),
            ("OMPI_MCA_btl_openib_if_exclude", "^", openib),
            ("OMPI_MCA_btl_tcp_if_include", "", true),
            ("OMPI_MCA_btl_tcp_if_exclude", "^", true),
        ];
        let counts = lists.into_iter().filter(|(_, _, counts)| *counts);
        counts.filter_map(|(name, sign, _)| Some((name, format!("{sign}{}", self.variable(name)?)))).collect()
    }
}

/// The adapter's timeout that is nearest to one of UCX's times, such as `1.5s` or `200ms`.
fn timeout_power(time: &str) -> Option<u8> {
    const UNITS: [(&str, f64); 6] =
        [("ms", 1e-3), ("us", 1e-6), ("ns", 1e-9), ("s", 1.0), ("m", 60.0), ("", 1.0)];
    let time = time.to_lowercase();
    let seconds =
        UNITS.iter().find_map(|(unit, scale)| Some(time.strip_suffix(unit)?.parse::<f64>().ok()? * scale));
    let power = (seconds.filter(|seconds| *seconds >= 0.0)? / 4.096e-6).log2().round().max(1.0);
    Some(if power > 31.0 { 0 } else { power as u8 })
}

/// TCP always stays, for failover. A list that leaves nothing that we know, such as `self`, says nothing.
fn transports(variable: &'static str, shm: bool, rdma: bool, tcp: bool) -> Option<Meaning> {
    let names = [shm.then_some("shm,"), rdma.then_some("rdma,"), Some("tcp")];
    (shm || rdma || tcp).then(|| (variable, names.into_iter().flatten().collect()))
}
