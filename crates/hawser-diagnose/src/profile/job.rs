//! A job's profiles, and how each rank's time divides.
//!
//! Times are shares of the rank's own run, because the ranks of a job that was killed last wrote at different moments.

use std::collections::{BTreeMap, HashMap};
use std::fs;
use std::path::{Path, PathBuf};

use hawser_boot::status::name_ranks;
use hawser_records::event::LinkEvent;
use hawser_records::profile::{Class, RankProfile, Site};

use super::units::counted;

/// These add up to 1.
#[derive(Clone, Copy, Default)]
pub(super) struct Shares {
    /// Outside MPI.
    pub work: f64,
    /// For a late partner.
    pub waiting: f64,
    /// Moving data, and all else in MPI.
    pub moving: f64,
    pub files: f64,
}

impl Shares {
    pub const NAMES: [&str; 4] = ["outside MPI", "waiting for a partner", "moving data", "files"];

    pub fn parts(self) -> [f64; 4] {
        [self.work, self.waiting, self.moving, self.files]
    }

    pub fn mean(ranks: &[Rank]) -> Self {
        let mean = |part: usize| {
            ranks.iter().map(|rank| rank.shares.parts()[part]).sum::<f64>() / ranks.len() as f64
        };
        Self { work: mean(0), waiting: mean(1), moving: mean(2), files: mean(3) }
    }
}

pub(super) struct Rank {
    pub profile: RankProfile,
    pub shares: Shares,
    /// The share that it waited for each rank, by index. `None` is an unknown partner.
    pub waits: Vec<(Option<usize>, f64)>,
}

impl Rank {
    pub fn share(&self, ns: u64) -> f64 {
        ns as f64 / self.profile.elapsed_ns.max(1) as f64
    }

    pub fn share_of_sites(&self, ns: impl Fn(&Site) -> u64) -> f64 {
        self.profile.sites.iter().map(|site| self.share(ns(site))).sum()
    }
}

pub struct Job {
    /// In order. Some may be missing, so an index is not a rank's number.
    pub(super) ranks: Vec<Rank>,
    pub(super) notes: Vec<String>,
    /// The length of the run.
    pub(super) seconds: f64,
}

/// The files in `folder` that are named as a rank's.
fn files_of_ranks(folder: &Path) -> Result<Vec<PathBuf>, String> {
    let is_ranks = |file: &PathBuf| {
        let name = file.file_name().and_then(|name| name.to_str()?.strip_suffix(".json"));
        name.is_some_and(|name| name.parse::<u32>().is_ok()) && file.is_file()
    };
    Ok(entries(folder)?.into_iter().filter(is_ranks).collect())
}

fn entries(folder: &Path) -> Result<Vec<PathBuf>, String> {
    let listed = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    listed.map_err(|error| format!("cannot read {}: {error}", folder.display()))
}

fn read_rank(file: &Path) -> Result<RankProfile, String> {
    let json = fs::read(file).map_err(|error| error.to_string());
    let profile = json.and_then(|json| RankProfile::parse(&json).map_err(|error| error.to_string()));
    profile.map_err(|cause| format!("cannot read {}: {cause}", file.display()))
}

impl Job {
    /// Reads a job's own folder, or else the latest job in a folder of jobs. Traces are dropped unless they are wanted.
    pub fn read(folder: &Path, wants_trace: bool) -> Result<Self, String> {
        let (mut files, mut notes) = (files_of_ranks(folder)?, Vec::new());
        if files.is_empty() {
            let jobs = entries(folder)?.into_iter().filter_map(|job| Some((files_of_ranks(&job).ok()?, job)));
            let jobs = Vec::from_iter(jobs.filter(|(files, _)| !files.is_empty()));
            // A spawned job starts after its parent, which is the one that the user has run.
            let order = |(files, _): &&(Vec<PathBuf>, PathBuf)| {
                files
                    .iter()
                    .take(8)
                    .find_map(|file| read_rank(file).ok())
                    .map(|one| (!one.is_spawned, one.start_ns))
            };
            let Some((latest, name)) = jobs.iter().max_by_key(order) else {
                return Err(format!(
                    "{} holds no profile; make one with mpirun --profile DIR",
                    folder.display()
                ));
            };
            notes.extend((jobs.len() > 1).then(|| {
                format!(
                    "This is the latest of {} jobs, {}. Name another's folder to see that.",
                    jobs.len(),
                    name.display()
                )
            }));
            files.clone_from(latest);
        }
        let (mut profiles, mut unread) = (Vec::new(), Vec::new());
        for file in &files {
            match read_rank(file) {
                Ok(profile) if wants_trace => profiles.push(profile),
                Ok(profile) => profiles.push(RankProfile { trace: Vec::new(), ..profile }),
                Err(cause) => unread.push(cause),
            }
        }
        match unread.iter().min() {
            Some(first) if profiles.is_empty() => return Err(first.clone()),
            Some(first) => notes.push(format!("{} left out: {first}", counted(unread.len(), "file"))),
            None => {}
        }
        if profiles.iter().any(|profile| profile.job != profiles[0].job) {
            return Err(format!("{} mixes the ranks of several jobs", folder.display()));
        }
        Ok(Self { notes, ..Self::of(profiles) })
    }

    /// There must be at least one.
    pub fn of(mut profiles: Vec<RankProfile>) -> Self {
        profiles.sort_by_key(|profile| profile.rank);
        profiles.dedup_by_key(|profile| profile.rank);
        let seconds =
            profiles.iter().map(|profile| profile.elapsed_ns).max().expect("a job has a rank") as f64 / 1e9;
        let ranks = profiles.into_iter().map(|profile| Rank {
            profile,
            shares: Shares::default(),
            waits: Vec::new(),
        });
        let mut job = Self { ranks: ranks.collect(), notes: Vec::new(), seconds };
        job.divide_time();
        job
    }

    fn divide_time(&mut self) {
        let mut moving = HashMap::new();
        for rank in &self.ranks {
            let peers = rank.profile.peers.iter().filter(|peer| peer.moving_ns > 0);
            moving.extend(peers.map(|peer| ((peer.rank, Some(rank.profile.rank)), peer.moving_ns)));
        }
        for index in 0..self.ranks.len() {
            let rank = &self.ranks[index];
            // While the receiver saw the data come, the sender's wait was not for a late partner.
            let late = rank.profile.peers.iter().map(|peer| {
                let moving = moving.get(&(Some(rank.profile.rank), peer.rank)).copied().unwrap_or(0);
                (
                    peer.rank.and_then(|peer| self.index_of(peer)),
                    rank.share(peer.waiting_ns.saturating_sub(moving)),
                )
            });
            let waits = Vec::from_iter(late.filter(|&(_, share)| share > 0.0));
            let of = |class| rank.share_of_sites(|site| if site.class == class { site.ns } else { 0 });
            let between_tests = (rank.share(rank.profile.polling_ns) - of(Class::Test)).max(0.0);
            // The times of threads add up, and may come to more than the run.
            let in_mpi = (rank.share_of_sites(|site| site.ns) + between_tests).min(1.0);
            let waiting = waits.iter().fold(0.0, |sum, (_, share)| sum + share).min(in_mpi);
            let is_file = |site: &Site| u64::from(site.class == Class::File);
            let files = rank.share_of_sites(|site| is_file(site) * site.ns.saturating_sub(site.waiting_ns));
            let files = files.min(in_mpi - waiting);
            let shares = Shares { work: 1.0 - in_mpi, waiting, moving: in_mpi - waiting - files, files };
            (self.ranks[index].shares, self.ranks[index].waits) = (shares, waits);
        }
    }

    pub(super) fn index_of(&self, rank: u32) -> Option<usize> {
        self.ranks.binary_search_by_key(&rank, |rank| rank.profile.rank).ok()
    }

    pub(super) fn first(&self) -> &RankProfile {
        &self.ranks[0].profile
    }

    /// As in `ranks 0-3,8`.
    pub(super) fn name(&self, indexes: &[usize]) -> String {
        let mut ranks = Vec::from_iter(indexes.iter().map(|&index| self.ranks[index].profile.rank));
        ranks.sort_unstable();
        name_ranks(&ranks)
    }

    /// The indexes of each host's ranks.
    pub(super) fn hosts(&self) -> BTreeMap<&str, Vec<usize>> {
        let mut hosts = BTreeMap::<_, Vec<_>>::new();
        self.ranks
            .iter()
            .enumerate()
            .for_each(|(index, rank)| hosts.entry(&*rank.profile.host).or_default().push(index));
        hosts
    }

    /// When the first rank started, since 1970.
    pub(super) fn start_ns(&self) -> u64 {
        self.ranks.iter().map(|rank| rank.profile.start_ns).min().unwrap_or(0)
    }

    /// The link events in order, each with its seconds since the start.
    pub(super) fn events(&self) -> Vec<(f64, &LinkEvent)> {
        let start = self.start_ns() as f64 / 1e9;
        let seconds =
            |event: &LinkEvent| Some(event.at()?.duration_since(std::time::UNIX_EPOCH).ok()?.as_secs_f64());
        let events = self.ranks.iter().flat_map(|rank| &rank.profile.events);
        let mut events =
            Vec::from_iter(events.filter_map(|event| Some(((seconds(event)? - start).max(0.0), event))));
        events.sort_by(|a, b| a.0.total_cmp(&b.0));
        events
    }
}
