//! Host files and `-H` lists, in Open MPI's and hydra's syntax.
//!
//! A name that gets through here is safe as an argument of `ssh`: it cannot be read as an option.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::net::{IpAddr, UdpSocket};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::options::Part;
use super::placement::MAX_RANKS;

const MAX_FILE_BYTES: u64 = 64 << 20;
const MAX_MENTIONS: usize = MAX_RANKS as usize;
const MAX_NAME_BYTES: usize = 255;

#[derive(Clone, Debug, PartialEq)]
pub struct Host {
    pub name: String,
    /// Absent when it is the host's number of cores.
    pub slots: Option<u32>,
    pub max_slots: Option<u32>,
}

impl Host {
    pub fn named(name: &str) -> Host {
        Host { name: name.into(), slots: None, max_slots: None }
    }
}

/// The hosts that `part` names, each once. Every spelling of this host becomes `this_host`.
pub fn of_part(part: &Part, this_host: &str) -> Result<Vec<Host>> {
    let (mut in_files, mut listed) = (Vec::new(), Vec::new());
    for file in &part.host_files {
        read_file(file, &mut in_files).with_context(|| format!("host file {file:?}"))?;
    }
    for list in &part.host_lists {
        let before = listed.len();
        parse_text(list, &mut listed).map_err(|(_, error)| error.context(format!("host list {list:?}")))?;
        ensure!(listed.len() > before, "the host list {list:?} names no host");
    }
    let (in_files, mut listed) = (merge(in_files, this_host), merge(listed, this_host));
    if listed.is_empty() {
        return Ok(in_files);
    }
    // Beside a host file, a list picks from it.
    for host in &mut listed {
        match in_files.iter().find(|other| other.name.eq_ignore_ascii_case(&host.name)) {
            Some(in_file) => (host.slots, host.max_slots) = (host.slots.or(in_file.slots), in_file.max_slots),
            None if in_files.is_empty() => host.slots = host.slots.or(Some(1)),
            None => bail!("-H names {}, which is not in the host file", host.name),
        }
    }
    Ok(listed)
}

fn read_file(file: &Path, mentions: &mut Vec<Host>) -> Result<()> {
    let mut bytes = Vec::new();
    File::open(file)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_FILE_BYTES, "it is over the limit of {} MiB", MAX_FILE_BYTES >> 20);
    let before = mentions.len();
    let (text, ..) = encoding_rs::UTF_8.decode(&bytes);
    parse_text(&text, mentions).map_err(|(line, error)| error.context(format!("line {line}")))?;
    ensure!(mentions.len() > before, "it names no host");
    Ok(())
}

/// An error comes with its line number.
fn parse_text(text: &str, mentions: &mut Vec<Host>) -> Result<(), (usize, anyhow::Error)> {
    let lines = text.lines().flat_map(|line| line.split('\r'));
    lines.zip(1..).try_for_each(|(line, number)| parse_line(line, mentions).map_err(|error| (number, error)))
}

/// Hosts with commas between them, each followed by `:N`, `N` or `slots=N`.
fn parse_line(line: &str, mentions: &mut Vec<Host>) -> Result<()> {
    let line = line.split('#').next().unwrap_or_default();
    let mut in_brackets = false;
    let items = line.split(|character| {
        in_brackets = (in_brackets || character == '[') && character != ']';
        !in_brackets && matches!(character, ',' | ';')
    });
    let mut latest = None;
    for item in items {
        let item = item.split('=').map(str::trim).collect::<Vec<_>>().join("=");
        for (position, word) in item.split_whitespace().filter(|word| *word != ":").enumerate() {
            let word = word.trim_matches(['"', '\'']);
            let bare_count = Some(word.trim_start_matches(':')).filter(|count| count.parse::<i64>().is_ok());
            if let Some((key, value)) = word.split_once('=').or(bare_count.map(|count| ("slots", count))) {
                let first = latest.with_context(|| format!("a host name must come before {word:?}"))?;
                mentions[first..].iter_mut().try_for_each(|host| set(host, key, value))?;
            } else {
                ensure!(
                    position == 0,
                    "{word:?} is not slots=N; give each host a line, and start comments with #"
                );
                latest = Some(mentions.len());
                add_hosts(word, mentions)?;
            }
        }
    }
    Ok(())
}

fn set(host: &mut Host, key: &str, value: &str) -> Result<()> {
    let field = match key.to_lowercase().as_str() {
        "slots" | "slot" | "cpu" | "count" => &mut host.slots,
        "max_slots" | "max-slots" => &mut host.max_slots,
        _ => bail!("{key:?} is not known; a host takes slots=N and max_slots=N"),
    };
    let count = value.parse().ok().filter(|count| *count <= MAX_RANKS);
    let count =
        count.with_context(|| format!("slots must be a number from 0 to {MAX_RANKS}, not {value:?}"))?;
    ensure!(field.replace(count).is_none(), "{} is given its {key} twice", host.name);
    Ok(())
}

fn add_hosts(word: &str, mentions: &mut Vec<Host>) -> Result<()> {
    // An IPv6 address is full of colons, and takes brackets when a count follows.
    let is_address = |text: &str| text.parse::<IpAddr>().is_ok();
    let (pattern, slots) =
        word.rsplit_once(':').filter(|_| !is_address(word.trim_matches(['[', ']']))).unzip();
    let pattern = pattern.unwrap_or(word);
    let pattern = Some(pattern.trim_matches(['[', ']'])).filter(|bare| is_address(bare)).unwrap_or(pattern);
    ensure!(pattern.len() <= 64 * MAX_NAME_BYTES, "a host name is {} bytes long", pattern.len());
    for name in expand(pattern, MAX_MENTIONS - mentions.len())? {
        let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
            && name.len() <= MAX_NAME_BYTES
            && name.chars().all(|character| character.is_ascii_alphanumeric() || "._-@".contains(character));
        ensure!(is_plain || is_address(&name), "{name:?} is not a host name");
        let mut host = Host::named(&name);
        if let Some(slots) = slots.filter(|slots| !slots.is_empty()) {
            set(&mut host, "slots", slots)?;
        }
        mentions.push(host);
    }
    Ok(())
}

/// Spells out `node[01-03,7]`, into at most `limit` names.
fn expand(pattern: &str, limit: usize) -> Result<Vec<String>> {
    let too_many = || format!("there are over {MAX_MENTIONS} hosts");
    let mut names = vec![String::new()];
    let mut rest = pattern;
    while let Some((before, bracketed)) = rest.split_once('[') {
        let ranges;
        (ranges, rest) = bracketed.split_once(']').with_context(|| format!("{pattern:?} lacks a ]"))?;
        let mut numbers = Vec::new();
        for range in ranges.split(',') {
            let (low, high) = range.split_once('-').unwrap_or((range, range));
            let ends =
                low.parse::<u32>().ok().zip(high.parse::<u32>().ok()).filter(|(low, high)| low <= high);
            let (first, last) =
                ends.with_context(|| format!("{range:?} in {pattern:?} is not a range of numbers"))?;
            ensure!(
                (numbers.len() + (last - first) as usize + 1).saturating_mul(names.len()) <= limit,
                too_many()
            );
            ensure!(
                names[0].len() + before.len() + low.len() <= MAX_NAME_BYTES,
                "{pattern:?} gives too long a name"
            );
            numbers.extend((first..=last).map(|number| format!("{number:0width$}", width = low.len())));
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |number| format!("{name}{before}{number}")))
            .collect();
    }
    ensure!(names.len() <= limit, too_many());
    Ok(names.into_iter().map(|name| name + rest).collect())
}

/// Adds up the mentions of each host. One of several that gives no count counts one slot.
fn merge(mentions: Vec<Host>, this_host: &str) -> Vec<Host> {
    let mut hosts: Vec<Host> = Vec::new();
    let mut positions = HashMap::new();
    for mut mention in mentions {
        if is_this_host(&mention.name, this_host) {
            mention.name = this_host.into();
        }
        mention.slots = mention.slots.or(mention.max_slots);
        let position = *positions.entry(mention.name.to_lowercase()).or_insert(hosts.len());
        match hosts.get_mut(position) {
            Some(host) => {
                host.slots = Some(host.slots.unwrap_or(1).saturating_add(mention.slots.unwrap_or(1)));
                host.max_slots = host.max_slots.zip(mention.max_slots).map(|(a, b)| a.saturating_add(b));
            }
            None => hosts.push(mention),
        }
    }
    hosts
}

/// Decides without a name server, which may be slow or out of reach.
fn is_this_host(name: &str, this_host: &str) -> bool {
    if let Ok(address) = name.parse::<IpAddr>() {
        // Connecting a datagram socket sends nothing. The route to our own address starts at that address.
        let any: IpAddr = if address.is_ipv4() { [0u8; 4].into() } else { [0u8; 16].into() };
        let source = UdpSocket::bind((any, 0))
            .and_then(|socket| socket.connect((address, 9)).and(socket.local_addr()));
        return source.is_ok_and(|source| source.ip() == address);
    }
    let is_short_for = |short: &str, long: &str| {
        long.split('.').next().is_some_and(|first| first.eq_ignore_ascii_case(short))
    };
    name.eq_ignore_ascii_case(this_host)
        || is_short_for("localhost", name)
        || is_short_for(name, this_host)
        || is_short_for(this_host, name)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The hosts as `name:slots`, with `?` for the number of cores.
    fn hosts(file: Option<&[u8]>, list: Option<&str>) -> Result<String> {
        let saved = tempfile::NamedTempFile::new()?;
        std::fs::write(&saved, file.unwrap_or_default())?;
        let part = Part {
            host_files: Vec::from_iter(file.map(|_| saved.path().into())),
            host_lists: Vec::from_iter(list.map(Into::into)),
            ..Part::default()
        };
        let show = |host: &Host| {
            format!("{}:{}", host.name, host.slots.map_or("?".into(), |slots| slots.to_string()))
        };
        Ok(of_part(&part, "me.example")?.iter().map(show).collect::<Vec<_>>().join(" "))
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
            &utf16,
        ] {
            assert_eq!(hosts(Some(file), None).unwrap(), "a:2 b:3", "{}", file.escape_ascii());
        }
    }

    #[test]
    fn a_bare_name_is_its_cores_in_a_file_and_one_slot_in_a_list() {
        assert_eq!(hosts(Some(b"a\nb\nb"), None).unwrap(), "a:? b:2");
        assert_eq!(hosts(None, Some("a,b:3,a,c")).unwrap(), "a:2 b:3 c:1");
        assert_eq!(hosts(Some(b"a:4\nb\nc:2"), Some("b,a")).unwrap(), "b:? a:4");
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
        for (line, complaint) in [
            ("b slots=two", "not \"two\""),
            ("b slots=-1", "not \"-1\""),
            ("b:2 slots=2", "twice"),
            ("b slost=2", "\"slost\" is not known"),
            ("b c", "give each host a line"),
            ("slots=2", "host name must come before"),
            ("-oProxyCommand", "not a host name"),
            ("b$(date)", "not a host name"),
            ("b[3-1]", "not a range"),
            ("b[0-9999][0-9999]", "over 1048576 hosts"),
        ] {
            let error =
                format!("{:#}", hosts(Some(format!("a\r\n{line}\r\n").as_bytes()), None).unwrap_err());
            assert!(error.contains("line 2") && error.contains(complaint), "{line}: {error}");
        }
        assert!(format!("{:#}", hosts(Some(b"# none\n"), None).unwrap_err()).contains("names no host"));
        assert!(hosts(Some(b"a"), Some("b")).unwrap_err().to_string().contains("not in the host file"));
    }
}
