//! Open MPI 5 takes the start of a keyword for the whole, in any letter case.

/// The entry of `known` that equals `word`, or else the only one that starts with it.
pub fn complete(word: &str, known: &[&'static str]) -> Option<&'static str> {
    let word = word.trim().to_lowercase();
    let mut started = known.iter().copied().filter(|keyword| !word.is_empty() && keyword.starts_with(&word));
    started
        .clone()
        .find(|keyword| *keyword == word)
        .or_else(|| started.next().filter(|_| started.next().is_none()))
}
