//! The `stat` file of a process or a thread in `/proc`.

pub struct Stat {
    pub id: u32,
    pub name: String,
    /// The kernel's letter: `R` for running, `S` for sleeping, `D` for waiting on a disk, `Z` for a zombie.
    pub state: char,
    pub parent: u32,
    /// Its processor time, in hundredths of a second.
    pub ticks: u64,
    pub threads_in_process: usize,
}

impl Stat {
    /// `entry` is a path below `/proc`, such as a process's id or `self/task/7`.
    pub fn read(entry: impl std::fmt::Display) -> Option<Stat> {
        Stat::parse(&String::from_utf8_lossy(&std::fs::read(format!("/proc/{entry}/stat")).ok()?))
    }

    fn parse(text: &str) -> Option<Stat> {
        let (id, rest) = text.split_once(" (")?;
        // The name may itself hold spaces and brackets.
        let (name, rest) = rest.rsplit_once(") ")?;
        let fields = Vec::from_iter(rest.split(' '));
        let number = |index: usize| fields.get(index)?.parse::<u64>().ok();
        Some(Stat {
            id: id.parse().ok()?,
            name: name.into(),
            state: fields[0].chars().next()?,
            parent: number(1)? as u32,
            ticks: number(11)? + number(12)?,
            threads_in_process: number(17)? as usize,
        })
    }

    /// It only waits for its parent to collect its status.
    pub fn has_ended(&self) -> bool {
        self.state == 'Z'
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_name_may_look_like_the_fields_after_it() {
        let stat = Stat::parse("7 (a) Z 1 (b) S 5 7 7 0 -1 0 0 0 0 0 30 12 0 0 20 0 3 0 99").unwrap();
        assert_eq!((stat.id, &*stat.name, stat.state), (7, "a) Z 1 (b", 'S'));
        assert_eq!((stat.parent, stat.ticks, stat.threads_in_process), (5, 42, 3));
    }
}
