//! Says why a job was slow, from the profiles of its ranks.
//!
//! `job` reads them, and splits each rank's time. `blame` follows the waits to the ranks that cause them, `causes`
//! makes the findings, and `sites` adds the call sites up. `text`, `page` and `trace` are the forms of the result.

mod blame;
mod causes;
mod job;
mod page;
mod sites;
mod text;
mod trace;
mod units;

pub use self::job::Job;
use self::sites::CallSite;
pub use self::sites::Namer;
use crate::Report;

/// What is known of a job, ready to be shown.
pub struct Analysis {
    job: Job,
    report: Report,
    /// The ranks that findings name, as indexes into the job's.
    accused: Vec<usize>,
    /// The most time first.
    sites: Vec<CallSite>,
}

impl Analysis {
    pub fn of(mut job: Job, namer: &mut Namer) -> Self {
        let (findings, accused) = causes::find(&job);
        let mut notes = std::mem::take(&mut job.notes);
        notes.extend(causes::notes(&job, &findings));
        Self { sites: sites::busiest(&job, namer), report: Report { findings, notes }, accused, job }
    }

    pub fn report(&self) -> &Report {
        &self.report
    }
}
