//! Samples, and the table of their medians and ratios.

use std::collections::BTreeMap;
use std::fmt::Write;

use crate::runtimes::{BARE, BASELINE};

/// A median of fewer batches than this is not shown.
pub const MIN_SAMPLES: usize = 3;

/// Microseconds or counts, by label, case and runtime. Runtime 0 is Hawser.
#[derive(Default)]
pub struct Samples(BTreeMap<String, BTreeMap<(String, usize), Vec<f64>>>);

impl Samples {
    pub fn add(&mut self, label: &str, case: &str, runtime: usize, microseconds: f64) {
        self.0.entry(label.into()).or_default().entry((case.into(), runtime)).or_default().push(microseconds);
    }

    /// Those after it move up.
    pub fn remove_runtime(&mut self, gone: usize) {
        for sampled in self.0.values_mut() {
            let kept = std::mem::take(sampled).into_iter().filter(|((_, runtime), _)| *runtime != gone);
            sampled.extend(
                kept.map(|((case, runtime), times)| ((case, runtime - usize::from(runtime > gone)), times)),
            );
        }
    }

    pub fn median(&self, label: &str, case: &str, runtime: usize) -> Option<f64> {
        median(self.0.get(label)?.get(&(case.into(), runtime))?)
    }

    /// A Markdown table per label. A case gets a ratio only if every runtime has enough batches under that
    /// label, since the one that is missing could have been the best.
    pub fn tables(&self, title: &str, cases: &[String], runtimes: &[&str]) -> String {
        let (mut text, width) = (String::new(), cases.iter().map(String::len).fold(18, usize::max));
        for (label, sampled) in &self.0 {
            let unit = match label.as_str() {
                "any" => "in microseconds".into(),
                "near" | "far" => format!("CPUs {label}, in microseconds"),
                counted => format!("in {counted}"),
            };
            let _ = writeln!(text, "\n{title}, {unit}\n");
            let _ = writeln!(
                text,
                "| {:<width$} |{} {:>10} |",
                "case",
                runtimes.iter().map(|name| format!(" {name:>10} |")).collect::<String>(),
                "ratio"
            );
            let _ =
                writeln!(text, "|{}|{}", "-".repeat(width + 2), "-----------:|".repeat(runtimes.len() + 1));
            let (mut ratios, mut to_baseline) = (Vec::new(), Vec::new());
            let peers_end = runtimes.iter().take_while(|name| ![BARE, BASELINE].contains(name)).count();
            let baseline = runtimes.iter().position(|&name| name == BASELINE);
            for case in cases.iter().filter(|&case| sampled.keys().any(|(name, _)| name == case)) {
                let medians: Vec<_> =
                    (0..runtimes.len()).map(|runtime| self.median(label, case, runtime)).collect();
                let ratio = ratio_to_best(&medians[..peers_end]);
                to_baseline.extend(baseline.and_then(|baseline| Some(medians[0]? / medians[baseline]?)));
                ratios.extend(ratio);
                let cells: String = medians
                    .into_iter()
                    .chain([ratio])
                    .map(|value| format!(" {:>10} |", value.map_or("-".into(), three_digits)))
                    .collect();
                let _ = writeln!(text, "| {case:<width$} |{cells}");
            }
            for (rival, ratios) in [("best peer", ratios), (BASELINE, to_baseline)] {
                let Some(worst) = ratios.iter().copied().reduce(f64::max) else { continue };
                let (mean, behind) =
                    (geometric_mean(&ratios), ratios.iter().filter(|&&ratio| ratio > 1.1).count());
                let _ = writeln!(
                    text,
                    "\n{} over the {rival}, in {} of {} cases: geometric mean {mean:.2}, worst {worst:.2}, {behind} above 1.1",
                    runtimes[0],
                    ratios.len(),
                    cases.len()
                );
            }
        }
        text
    }
}

pub fn geometric_mean(ratios: &[f64]) -> f64 {
    (ratios.iter().map(|ratio| ratio.ln()).sum::<f64>() / ratios.len() as f64).exp()
}

fn median(samples: &[f64]) -> Option<f64> {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    (sorted.len() >= MIN_SAMPLES).then(|| (sorted[(sorted.len() - 1) / 2] + sorted[sorted.len() / 2]) / 2.0)
}

fn ratio_to_best(medians: &[Option<f64>]) -> Option<f64> {
    let medians: Vec<f64> = medians.iter().copied().collect::<Option<_>>()?;
    Some(medians[0] / medians[1..].iter().copied().reduce(f64::min)?)
}

fn three_digits(value: f64) -> String {
    format!("{value:.*}", (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ratios_compare_medians_within_one_label_and_need_every_peer() {
        let mut samples = Samples::default();
        for (runtime, times) in [[1.0, 2.0, 90.0], [8.0, 8.0, 8.0], [0.1, 4.0, 5.0]].into_iter().enumerate() {
            times.into_iter().for_each(|time| samples.add("near", "a", runtime, time));
        }
        (0..6).for_each(|i| samples.add("far", "a", i % 2, 7.0));
        let text = samples.tables("t", &["a".into()], &["us", "slow", "fast"]);
        assert_eq!(text.matches("geometric mean").count(), 1);
        assert!(text.ends_with("geometric mean 0.50, worst 0.50, 0 above 1.1\n"), "{text}");
    }

    #[test]
    fn a_baseline_gets_a_line_of_its_own_and_neither_it_nor_the_bare_machine_is_a_peer() {
        let mut samples = Samples::default();
        (0..12).for_each(|i| samples.add("any", "a", i % 4, [2.0, 8.0, 0.5, 1.0][i % 4]));
        let text = samples.tables("t", &["a".into()], &["us", "peer", BARE, BASELINE]);
        assert!(text.contains("best peer, in 1 of 1 cases: geometric mean 0.25"), "{text}");
        assert!(text.contains("baseline, in 1 of 1 cases: geometric mean 2.00"), "{text}");
    }

    #[test]
    fn the_others_keep_their_samples_when_a_runtime_is_removed() {
        let mut samples = Samples::default();
        (0..9).for_each(|i| samples.add("any", "a", i % 3, [1.0, 2.0, 4.0][i % 3]));
        samples.remove_runtime(1);
        assert_eq!(
            [0, 1, 2].map(|runtime| samples.median("any", "a", runtime)),
            [Some(1.0), Some(4.0), None]
        );
    }

    #[test]
    fn a_case_has_no_row_under_a_unit_that_it_is_not_measured_in() {
        let mut samples = Samples::default();
        samples.add("any", "start", 0, 1.0);
        samples.add("MiB", "memory", 0, 1.0);
        let text = samples.tables("t", &["start".into(), "memory".into()], &["us", "peer"]);
        assert_eq!((text.matches("| start").count(), text.matches("| memory").count()), (1, 1), "{text}");
    }
}
