//! Hydra's `-rankmap`: the host of each rank, counted from 0, as in `1,1,2,2` or `(1,2,2)`.

use anyhow::{Context, Result};

use super::MAX_RANKS;

/// A block `(FIRST,HOSTS,EACH)` gives `EACH` ranks in a row to each of `HOSTS` hosts.
pub fn parse(text: &str) -> Result<Vec<u32>> {
    let text = String::from_iter(text.split_whitespace());
    let list = text.strip_prefix("(vector,").and_then(|rest| rest.strip_suffix(')')).unwrap_or(&text);
    let mut in_block = false;
    let items = list.split(|character| {
        in_block = (in_block || character == '(') && character != ')';
        !in_block && character == ','
    });
    let block = |item: &str| {
        let numbers = item.trim_matches(['(', ')']).split(',').map(|number| number.parse::<u32>().ok());
        let (first, hosts, each) = match numbers.collect::<Option<Vec<_>>>()?[..] {
            [host] => (host, 1, 1),
            [first, hosts, each] if hosts > 0 && each > 0 => (first, hosts, each),
            _ => return None,
        };
        Some(
            (first..first.checked_add(hosts)?).flat_map(move |host| std::iter::repeat_n(host, each as usize)),
        )
    };
    let blocks = items.map(block).collect::<Option<Vec<_>>>();
    let blocks =
        blocks.with_context(|| format!("-rankmap takes a list like 0,0,1 or (0,2,4), not {text:?}"))?;
    Ok(blocks.into_iter().flatten().take(MAX_RANKS as usize).collect())
}
