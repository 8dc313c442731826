use std::fs;

use super::*;

/// `NAME=VALUE` each, with `mca_` for `OMPI_MCA_`.
pub(super) fn sources(variables: &[&str]) -> Sources {
    try_sources(variables).unwrap()
}

fn try_sources(variables: &[&str]) -> Result<Sources, BootError> {
    let split = |text: &&str| {
        let (name, value) = text.split_once('=').unwrap();
        (
            name.strip_prefix("mca_").map_or(name.into(), |name| format!("OMPI_MCA_{name}")).into(),
            value.into(),
        )
    };
    Sources::new(["HAWSER_SITE_FILE=/dev/null"].iter().chain(variables).map(split), None)
}

fn with(variable: &str) -> Result<Settings, BootError> {
    sources(&[variable]).settings()
}

fn value(sources: &Sources, name: &str) -> String {
    sources.resolve(SETTINGS.iter().find(|setting| setting.name == name).unwrap()).0
}

#[test]
fn blank_is_unset_and_letter_case_and_spaces_do_not_matter() {
    assert_eq!(with("HAWSER_TRANSPORTS= ").unwrap().transports, Settings::default().transports);
    let transports = with("HAWSER_TRANSPORTS= TCP , Shm,\r").unwrap().transports;
    assert_eq!(transports, Transports { shm: true, tcp: true, ..Transports::default() });
    assert!(with("HAWSER_REPORT=Yes ").unwrap().report && !Settings::default().report);
}

#[test]
fn patience_is_a_bounded_number_of_seconds() {
    assert_eq!(Settings::default().patience, Duration::from_secs(1000));
    assert_eq!(with("HAWSER_PATIENCE=2.5 s").unwrap().patience, Duration::from_millis(2500));
    for bad in ["0", "-1", "nan", "inf", "1e9", "2m", "500ms"] {
        assert!(with(&format!("HAWSER_PATIENCE={bad}")).is_err(), "{bad}");
    }
}

#[test]
fn a_bad_value_is_named_with_its_setting() {
    let error = with("HAWSER_TRANSPORTS=shm,ib").unwrap_err().to_string();
    assert!(error.contains("HAWSER_TRANSPORTS") && error.contains("\"ib\""), "{error}");
    for bad in ["TRANSPORTS=,", "REPORT=maybe", "SERVICE_LEVEL=16", "TCP_PORTS=9-8", "TCP_PORTS=0-5"] {
        assert!(with(&format!("HAWSER_{bad}")).is_err(), "{bad}");
    }
}

#[test]
fn the_peers_lists_of_transports_are_read_for_what_they_mean() {
    for (variables, meaning) in [
        (&["mca_pml=ucx", "mca_btl=^vader,tcp,openib,uct"][..], "shm,rdma,tcp"),
        (&["mca_btl=openib,self,vader"], "shm,rdma,tcp"),
        (&["mca_btl=^openib"], "shm,rdma,tcp"),
        (&["mca_pml=replaced_by_hawser.ucx", "mca_btl=self,tcp"], "shm,rdma,tcp"),
        (&["mca_btl=self"], "shm,rdma,tcp"),
        (&["mca_btl=TCP,self"], "tcp"),
        (&["mca_pml=ob1", "mca_btl=vader,tcp,self", "UCX_TLS=rc"], "shm,tcp"),
        (&["UCX_TLS=^dc"], "shm,rdma,tcp"),
        (&["UCX_TLS=^ib"], "shm,tcp"),
        (&["UCX_TLS=rc_x,self"], "rdma,tcp"),
        (&["UCX_TLS=tcp,sm,ud:aux,cuda_copy"], "shm,tcp"),
        (&["UCX_TLS=tcp", "HAWSER_TRANSPORTS=rdma"], "rdma"),
    ] {
        assert_eq!(value(&sources(variables), "HAWSER_TRANSPORTS"), meaning, "{variables:?}");
    }
}

#[test]
fn single_copy_is_off_where_open_mpi_was_told_to_do_without() {
    for (variable, meaning) in [
        ("mca_btl_vader_single_copy_mechanism=none", "0"),
        ("mca_btl_vader_single_copy_mechanism=cma", "1"),
        ("mca_smsc=^cma", "0"),
        ("mca_smsc=^xpmem", "1"),
    ] {
        assert_eq!(value(&sources(&[variable]), "HAWSER_SINGLE_COPY"), meaning, "{variable}");
    }
}

#[test]
fn ucxs_retry_timeout_is_rounded_to_a_power_that_an_adapter_takes() {
    let power = |time| value(&sources(&[&format!("UCX_RC_TIMEOUT={time}")]), "HAWSER_RETRY_TIMEOUT");
    assert_eq!(
        ["1.0s", "4", "70ms", "500000us", "1m", "0", "inf", "soon", "-1s"].map(power),
        ["18", "20", "14", "17", "24", "1", "0", "auto", "auto"]
    );
}

#[test]
fn the_peers_numbers_and_verbosity_carry_over_and_the_rest_means_nothing() {
    let variables = [
        "UCX_IB_GID_INDEX=3",
        "mca_btl_openib_ib_service_level=5",
        "UCX_IB_TRAFFIC_CLASS=106",
        "UCX_IB_PKEY=0x8002",
        "mca_btl_openib_ib_timeout=20",
        "UCX_RC_RETRY_COUNT=3",
    ];
    let fabric = Fabric {
        gid_index: Some(3),
        partition: Some(0x8002),
        service_level: 5,
        traffic_class: Some(106),
        retry_timeout: Some(20),
        retry_count: Some(3),
    };
    assert_eq!(sources(&variables).settings().unwrap().fabric(), fabric);
    let ports = sources(&["mca_btl_tcp_port_min_v4=5000", "mca_btl_tcp_port_range_v4=100"]);
    assert_eq!(value(&ports, "HAWSER_TCP_PORTS"), "5000-5099");
    for talkative in ["mca_pml_ucx_verbose=100", "UCX_LOG_LEVEL=DEBUG"] {
        assert!(with(talkative).unwrap().report, "{talkative}");
    }
    let idle = [
        "mca_btl_openib_warn_default_gid_prefix=4",
        "UCX_LOG_LEVEL=error",
        "mca_btl_base_verbose=0",
        "UCX_IB_SL=99",
    ];
    assert_eq!(sources(&idle).settings().unwrap(), sources(&[]).settings().unwrap());
}

#[test]
fn the_environment_comes_before_the_users_file_and_that_before_the_sites() {
    let home = tempfile::tempdir().unwrap();
    let (users, site) = (home.path().join(".openmpi/mca-params.conf"), home.path().join("site"));
    fs::create_dir(users.parent().unwrap()).unwrap();
    fs::write(
        &users,
        "\u{feff}# don't\r\n\r\nBTL = \"tcp,self\"\t# for now\r\n--mca btl_openib_gid_index 2\r",
    )
    .unwrap();
    fs::write(&site, "export hawser_transports=rdma\nHAWSER_TCP_PORTS = 5000-5009\nUCX_IB_GID_INDEX=1")
        .unwrap();
    let places = [format!("HOME={}", home.path().display()), format!("HAWSER_SITE_FILE={}", site.display())];
    let sources = sources(&[&places[0], &places[1], "UCX_IB_GID_INDEX=7"]);
    let values =
        ["HAWSER_TRANSPORTS", "HAWSER_TCP_PORTS", "HAWSER_GID_INDEX"].map(|name| value(&sources, name));
    assert_eq!(values, ["tcp", "5000-5009", "7"]);

    fs::write(&site, "\r\nHAWSER_REPORT\r\n").unwrap();
    let error = try_sources(&[&places[1]]).err().unwrap().to_string();
    assert!(error.contains("site\": line 2 is not"), "{error}");
    fs::write(&site, "HAWSER_REPORT=2").unwrap();
    assert!(with(&places[1]).unwrap_err().to_string().contains(&format!("in {}", site.display())));
}

#[test]
fn the_pml_that_stops_open_mpi_does_not_hide_a_files() {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, "pml = ucx\nbtl = self,tcp").unwrap();
    let listed = format!("mca_mca_base_param_files={}", file.path().display());
    let transports =
        |pml| value(&sources(&[&listed, &format!("mca_pml={REFUSED_PML}{pml}")]), "HAWSER_TRANSPORTS");
    assert_eq!(["", "ob1"].map(transports), ["shm,rdma,tcp", "tcp"]);
}

#[test]
fn a_misspelt_setting_gets_a_suggestion() {
    let lines =
        sources(&["HAWSER_TRANSPORT=tcp", "HAWSER_CC=icc", "HAWSER_ZEBRA=1", "UCX_ZEBRA=1"]).misspellings();
    assert_eq!(lines.len(), 2);
    assert!(
        lines[0].ends_with("did you mean HAWSER_TRANSPORTS?") && lines[1].ends_with("lists them"),
        "{lines:?}"
    );
}
