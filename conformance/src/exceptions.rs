//! The programs that are left out or that fail. The docs' tables are the one list of them.

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Exception {
    LeftOut,
    Fails,
    /// It fails, but for a race or an unset variable of its own.
    Varies,
}

/// Paths, or with a closing slash, folders.
#[derive(Default)]
pub struct Exceptions(Vec<(&'static str, Exception)>);

impl Exceptions {
    /// Checking adds the programs that break a rule of the standard.
    pub fn of_the_docs(is_checked: bool) -> Self {
        let row = |row: &'static str| {
            let ["", paths, verdict, ..] = row.split('|').map(str::trim).collect::<Vec<_>>()[..] else {
                return None;
            };
            let exception = match verdict {
                "left out" => Exception::LeftOut,
                "fails" | "alarm" => Exception::Fails,
                "varies" => Exception::Varies,
                _ => return None,
            };
            Some(paths.split('`').skip(1).step_by(2).map(move |path| (path, exception)))
        };
        let of_checking = if is_checked { include_str!("../../docs/checking.md") } else { "" };
        let rows = of_checking.lines().chain(include_str!("../../docs/reference/conformance.md").lines());
        Self(rows.filter_map(row).flatten().collect())
    }

    pub fn of(&self, path: &str) -> Option<Exception> {
        let covers = |listed: &str| listed == path || listed.ends_with('/') && path.starts_with(listed);
        self.0.iter().find(|(listed, _)| covers(listed)).map(|(_, exception)| *exception)
    }
}
