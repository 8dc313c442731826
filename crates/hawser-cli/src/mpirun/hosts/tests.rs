use anyhow::Result;

use super::*;
use crate::mpirun::options::AppContext;

/// The hosts as `name:slots`, with `?` for the number of cores.
fn hosts(file: Option<&[u8]>, list: Option<&str>) -> Result<String> {
    let saved = tempfile::NamedTempFile::new()?;
    std::fs::write(&saved, file.unwrap_or_default())?;
    let part = AppContext {
        host_files: Vec::from_iter(file.map(|_| saved.path().into())),
        host_lists: Vec::from_iter(list.map(Into::into)),
        ..AppContext::default()
    };
    let show =
        |host: &Host| format!("{}:{}", host.name, host.slots.map_or("?".into(), |slots| slots.to_string()));
    Ok(Site::new("me.example", None).named(&part)?.hosts.iter().map(show).collect::<Vec<_>>().join(" "))
}

#[test]
fn every_way_of_writing_a_file_gives_the_same_hosts() {
    let utf16: Vec<u8> =
        "\u{feff}a slots=2\r\nb slots=3\r\n".encode_utf16().flat_map(u16::to_le_bytes).collect();
    for file in [
        &b"a slots=2\nb slots=3\n"[..],
        b"\xef\xbb\xbf# rack caf\xe9\r\n\r\n  a\tSlots = 2 # fast\r\nb max_slots=3",
        b"a slots=2\rb cpu=3\r",
        b"a:2\nb: 3\n",
        b"a 2\n\"b\",3\n",
        b"a\nb\nA\nb slots=2\n",
        b"a:2, b : 3;\n",
        b"// two\na count=2 /* was\n4 */\nb slots-max = 3 // new\n",
        b"a 2 all.q@a UNDEFINED\nb 3 all.q@b 0,0:0,1:0,2\n",
        b"a:2 binding=user:0,1 user=me\nb:3 ifhn=b-ib port=22 sockets=2 cores_per_socket=8\n",
        b"rank 0=a slot=0\nrank 1=b slot=0:1,2\nrank 2 = a\nb slots=2",
        b"a:2\nc:4\nb:3\n^c\n",
        &utf16,
    ] {
        assert_eq!(hosts(Some(file), None).unwrap(), "a:2 b:3", "{}", file.escape_ascii());
    }
}

#[test]
fn a_bare_name_is_its_cores_in_a_file_and_one_slot_in_a_list() {
    assert_eq!(hosts(Some(b"a\nb\nb"), None).unwrap(), "a:? b:2");
    assert_eq!(hosts(None, Some("a,b:3,a,c")).unwrap(), "a:2 b:3 c:1");
    assert_eq!(hosts(None, Some("a:*,b:auto,c")).unwrap(), "a:? b:? c:1");
    assert_eq!(hosts(Some(b"a:4\nb\nc:2"), Some("b,a")).unwrap(), "b:? a:4");
}

#[test]
fn within_an_allocation_a_list_picks_from_it() {
    let allocation = parse_list("a:4,me:3").unwrap();
    let picked = |list: &str| {
        Site::new("me.example", Some(&allocation))
            .named(&AppContext { host_lists: vec![list.into()], ..AppContext::default() })
            .map(|named| named.hosts)
    };
    assert_eq!(picked("localhost,A.example:2").unwrap(), parse_list("me:3,a:2").unwrap());
    assert!(picked("b").unwrap_err().to_string().contains("not in the batch job's allocation"));
}

#[test]
fn ranges_keep_their_padding() {
    assert_eq!(hosts(None, Some("n[08-10,3]:2,r[1-2]x")).unwrap(), "n08:2 n09:2 n10:2 n3:2 r1x:1 r2x:1");
}

#[test]
fn all_names_of_this_host_are_one_host() {
    assert_eq!(
        hosts(None, Some("localhost,127.0.0.1,ME,me.example:2,me.other")).unwrap(),
        "me.example:5 me.other:1"
    );
}

#[test]
fn a_mistake_names_its_line_and_cause() {
    for (line, stderr_tail) in [
        ("b slots=two", "not \"two\""),
        ("b slots=-1", "not \"-1\""),
        ("b:2 slots=2", "twice"),
        ("b slost=2", "\"slost\" is not known"),
        ("b c", "give each host a line"),
        ("slots=2", "host name must come before"),
        ("-oProxyCommand", "not a host name"),
        ("b$(date)", "not a host name"),
        ("b user=-oProxyCommand", "not a user's name"),
        ("b port=ssh", "not a port"),
        ("b /* open", "lacks its */"),
        ("b[3-1]", "not a range"),
        ("b[0-9999][0-9999]", "over 1048576 hosts"),
    ] {
        let error = format!("{:#}", hosts(Some(format!("a\r\n{line}\r\n").as_bytes()), None).unwrap_err());
        assert!(error.contains("line 2") && error.contains(stderr_tail), "{line}: {error}");
    }
    assert!(format!("{:#}", hosts(Some(b"# none\n"), None).unwrap_err()).contains("names no host"));
    assert!(hosts(Some(b"a"), Some("b")).unwrap_err().to_string().contains("not in the host file"));
}

#[test]
fn hosts_can_be_named_by_their_place_or_left_out() {
    let file = Some(&b"a:1\nb:2\nc:3\nd:4"[..]);
    for (list, expected) in [
        ("+n2,+n0:5", "c:3 a:5"),
        ("b,+e:2", "b:2 a:1 c:3"),
        ("+e,+n1", "a:1 c:3 d:4 b:2"),
        ("!^b,c", "a:1 d:4"),
        ("a,b,^b", "a:1"),
    ] {
        assert_eq!(hosts(file, Some(list)).unwrap(), expected);
    }
    for (list, stderr_tail) in [("+n4", "only 4"), ("a,+e:4", "only 3"), ("^a,b,c,d", "leaves no host")] {
        assert!(hosts(file, Some(list)).unwrap_err().to_string().contains(stderr_tail), "{list}");
    }
}
