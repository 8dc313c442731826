//! Host files and host lists, as Open MPI, hydra and Grid Engine write them.
//!
//! A name that gets through here is safe as an argument of `ssh`: it cannot be read as an option.

use std::net::IpAddr;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use super::Host;
use crate::mpirun::placement::{MAX_RANKS, Pattern};

const MAX_MENTIONS: usize = MAX_RANKS as usize;
const MAX_NAME_BYTES: usize = 255;

pub fn read_file(file: &Path, mentions: &mut Vec<Host>) -> Result<()> {
    let before = mentions.len();
    parse_text(&hawser_boot::read_text(file)?, mentions)
        .map_err(|(line, error)| error.context(format!("line {line}")))?;
    ensure!(mentions.len() > before, "it names no host");
    Ok(())
}

pub fn parse_list(list: &str) -> Result<Vec<Host>> {
    let mut mentions = Vec::new();
    parse_text(list, &mut mentions).map_err(|(_, error)| error.context(format!("host list {list:?}")))?;
    ensure!(!mentions.is_empty(), "the host list {list:?} names no host");
    Ok(mentions)
}

/// An error comes with its line number.
fn parse_text(text: &str, mentions: &mut Vec<Host>) -> Result<(), (usize, anyhow::Error)> {
    let mut comment_from = None;
    for (line, number) in text.lines().zip(1..) {
        let line = without_comments(line, number, &mut comment_from);
        parse_line(&line, mentions).map_err(|error| (number, error))?;
    }
    comment_from.map_or(Ok(()), |number| Err((number, anyhow::anyhow!("the comment lacks its */"))))
}

/// `comment_from` is the number of the line whose `/*` is still open.
fn without_comments(mut rest: &str, number: usize, comment_from: &mut Option<usize>) -> String {
    let mut kept = String::new();
    loop {
        if comment_from.is_some() {
            let Some((_, after)) = rest.split_once("*/") else { return kept };
            (rest, *comment_from) = (after, None);
        }
        let starts =
            |(at, _): &(usize, &str)| ["#", "//", "/*"].iter().any(|mark| rest[*at..].starts_with(mark));
        let at = rest.match_indices(['#', '/']).find(starts).map_or(rest.len(), |(at, _)| at);
        kept.extend([&rest[..at], " "]);
        let Some(after) = rest[at..].strip_prefix("/*") else { return kept };
        (rest, *comment_from) = (after, Some(number));
    }
}

/// Hosts with commas between them, each followed by `:N`, `N` or fields such as `slots=N`.
fn parse_line(line: &str, mentions: &mut Vec<Host>) -> Result<()> {
    let line = line.split('=').map(str::trim).collect::<Vec<_>>().join("=");
    let mut words = Vec::from_iter(line.split_whitespace());
    match words[..] {
        // Grid Engine's lines go on with a queue and processors.
        [_, count, queue, ..] if count.parse::<u32>().is_ok() && is_queue(queue) => words.truncate(2),
        // Open MPI takes a rank file for a host file.
        ["rank", entry, ..] if entry.split_once('=').is_some_and(|(rank, _)| rank.parse::<u32>().is_ok()) => {
            let first = mentions.len();
            add_hosts(entry.split_once('=').unwrap_or_default().1, mentions)?;
            return mentions[first..].iter_mut().try_for_each(|host| set(host, "slots", "1"));
        }
        _ => {}
    }
    // Commas inside a `binding=` do not separate hosts.
    let (bindings, words): (Vec<&str>, Vec<&str>) =
        words.into_iter().partition(|word| word.to_lowercase().starts_with("binding="));
    let (line, mut in_brackets) = (words.join(" "), false);
    let items = line.split(|character| {
        in_brackets = (in_brackets || character == '[') && character != ']';
        !in_brackets && matches!(character, ',' | ';')
    });
    let mut latest = None;
    for item in items.chain(bindings) {
        for (position, word) in item.split_whitespace().filter(|word| *word != ":").enumerate() {
            let word = word.trim_matches(['"', '\'']);
            let bare_count = Some(word.trim_start_matches(':')).filter(|count| count.parse::<i64>().is_ok());
            if let Some((key, value)) = word.split_once('=').or(bare_count.map(|count| ("slots", count))) {
                let first = latest.with_context(|| format!("a host name must come before {word:?}"))?;
                let value = value.trim_matches(['"', '\'']);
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

fn is_queue(word: &str) -> bool {
    word.contains('@') && !word.contains('=')
}

fn set(host: &mut Host, key: &str, value: &str) -> Result<()> {
    let is_new = match key.to_lowercase().replace('-', "_").as_str() {
        "slots+" | "slots_" => {
            host.rises = Some(key.ends_with('+'));
            host.slots.replace(slots(value)?).is_none()
        }
        "slots" | "slot" | "cpu" | "count" => host.slots.replace(slots(value)?).is_none(),
        "max_slots" | "slots_max" | "max_cpu" | "cpu_max" | "max_count" | "count_max" => {
            host.max_slots.replace(slots(value)?).is_none()
        }
        "user" | "username" | "user_name" => {
            let is_name = check_name(value).is_ok() && !value.contains(['@', ':']);
            ensure!(is_name, "{value:?} is not a user's name");
            host.user.replace(value.into()).is_none()
        }
        "port" => {
            let port = value.parse().ok().with_context(|| format!("{value:?} is not a port"))?;
            host.port.replace(port).is_none()
        }
        "binding" => match Pattern::new(value, None) {
            Some(pattern) => host.binding.replace(pattern).is_none(),
            None => host.ignored.replace("binding= in a host file (Hawser has no such binding)").is_none(),
        },
        "ifhn" => {
            host.ignored = Some("ifhn= in a host file (ranks try every interface; see HAWSER_DEVICES)");
            true
        }
        "boards" | "sockets" | "sockets_per_board" | "cores" | "cores_per_socket" => {
            host.ignored = Some("a host file's boards, sockets and cores (each host is asked for its own)");
            true
        }
        _ => bail!(
            "{key:?} is not known; a host takes slots=N, max_slots=N, user=NAME, port=N and binding=HOW"
        ),
    };
    ensure!(is_new, "{} is given its {key} twice", host.name);
    Ok(())
}

fn slots(text: &str) -> Result<u32> {
    let count = text.parse().ok().filter(|count| *count <= MAX_RANKS);
    count.with_context(|| format!("slots must be a number from 0 to {MAX_RANKS}, not {text:?}"))
}

/// A host that is named by its place among the job's.
#[derive(Clone, Copy)]
pub enum Relative {
    /// `+n2`
    Nth(usize),
    /// `+e:2`, or `+e` for all: hosts that nothing before has named.
    Empty(Option<usize>),
}

pub fn relative(name: &str) -> Option<Relative> {
    match name.to_lowercase().split_at_checked(2)? {
        ("+n", index) => index.parse().ok().map(Relative::Nth),
        ("+e", "") => Some(Relative::Empty(None)),
        ("+e", count) => Some(Relative::Empty(Some(count.strip_prefix(':')?.parse().ok()?))),
        _ => None,
    }
}

fn add_hosts(word: &str, mentions: &mut Vec<Host>) -> Result<()> {
    let bare = word.trim_start_matches(['!', '^']);
    let (is_excluded, word) = (bare != word, bare);
    // An IPv6 address is full of colons, and takes brackets when a count follows.
    let is_address = |text: &str| text.parse::<IpAddr>().is_ok();
    let has_no_count = is_address(word.trim_matches(['[', ']'])) || relative(word).is_some();
    let (pattern, slots) = word.rsplit_once(':').filter(|_| !has_no_count).unzip();
    let pattern = pattern.unwrap_or(word);
    let pattern = Some(pattern.trim_matches(['[', ']'])).filter(|bare| is_address(bare)).unwrap_or(pattern);
    ensure!(pattern.len() <= 64 * MAX_NAME_BYTES, "a host name is {} bytes long", pattern.len());
    for name in expand(pattern, MAX_MENTIONS - mentions.len())? {
        if relative(&name).is_none() {
            check_name(&name)?;
        }
        let mut host = Host { is_excluded, ..Host::named(&name) };
        host.is_whole = slots.is_some_and(|slots| slots == "*" || slots.eq_ignore_ascii_case("auto"));
        if let Some(slots) = slots.filter(|slots| !slots.is_empty() && !host.is_whole) {
            let count = slots.trim_start_matches(['+', '-']);
            set(&mut host, &format!("slots{}", &slots[..slots.len() - count.len()]), count)?;
        }
        mentions.push(host);
    }
    Ok(())
}

pub fn check_name(name: &str) -> Result<()> {
    let is_plain = name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.len() <= MAX_NAME_BYTES
        && name.chars().all(|character| character.is_ascii_alphanumeric() || "._-@".contains(character));
    ensure!(is_plain || name.parse::<IpAddr>().is_ok(), "{name:?} is not a host name");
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
