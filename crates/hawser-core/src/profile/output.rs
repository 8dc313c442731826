//! Writes a rank's profile, and again as the job goes on. A signal may end the rank at any moment, so each
//! version takes the last one's place at once.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use hawser_records::profile::RankProfile;
use hawser_sys::process::tell_user;
use rustix::fs::{Access, access};

use crate::runtime::{STATE, State, launcher};

/// Between these, the gap is a tenth of the run so far. That is what a job that is killed loses, and it spares the
/// file system under a long one.
const SHORTEST_GAP: Duration = Duration::from_millis(250);
const LONGEST_GAP: Duration = Duration::from_secs(300);

#[derive(Default)]
struct Progress {
    is_complete: bool,
    has_failed: bool,
}

pub(super) struct Output {
    file: PathBuf,
    /// Held while the file is written.
    progress: Mutex<Progress>,
}

impl Output {
    /// Each job has a folder of its own in `folder`, so jobs can share one.
    pub fn start(folder: &Path, job: u64) -> io::Result<Arc<Self>> {
        // The program may change its directory.
        let folder = std::path::absolute(folder)?.join(format!("{job:016x}"));
        fs::create_dir_all(&folder)?;
        access(&folder, Access::WRITE_OK)?;
        let file = folder.join(format!("{}.json", launcher().rank()));
        let output = Arc::new(Self { file, progress: Mutex::default() });
        let (own, start) = (Arc::downgrade(&output), Instant::now());
        hawser_sys::thread::spawn_without_signals("hawser-profile", move || {
            // The ranks of a large job spread over the gap, and do not all write at once.
            let part = 0.75 + f64::from(launcher().rank()) / f64::from(launcher().size()) / 4.0;
            loop {
                std::thread::sleep((start.elapsed() / 10).clamp(SHORTEST_GAP, LONGEST_GAP).mul_f64(part));
                let Some(output) = own.upgrade() else { return };
                let profile = STATE.visit().as_ref().and_then(State::snapshot);
                profile.iter().for_each(|profile| output.write(profile));
            }
        })?;
        Ok(output)
    }

    pub fn write(&self, profile: &RankProfile) {
        let mut progress = self.progress.lock().expect("a panic ends the job");
        if progress.is_complete {
            return;
        }
        progress.is_complete = profile.is_complete;
        // A host's ranks mostly fail alike.
        if let Err(error) = self.replace(profile)
            && !std::mem::replace(&mut progress.has_failed, true)
            && launcher().local_ranks()[0] == launcher().rank()
        {
            tell_user(&format!(
                "hawser: cannot write the profile {:?}: {error}. The job goes on.\n",
                self.file
            ));
        }
    }

    fn replace(&self, profile: &RankProfile) -> io::Result<()> {
        let partial = self.file.with_extension("partial");
        let mut out = BufWriter::new(File::create(&partial)?);
        profile.write(&mut out)?;
        out.flush()?;
        drop(out);
        fs::rename(partial, &self.file)
    }
}
