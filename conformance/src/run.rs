//! Runs one line, and judges it by the suite's own rules.

use std::path::Path;
use std::process::{Command, Stdio};

use crate::testlist::Line;

/// The suite's own default.
const SECONDS: u32 = 180;
/// What `timeout` exits with.
const TIMED_OUT: i32 = 124;
/// What `mpirun` exits with at the suite's limit.
const OUT_OF_TIME: i32 = 110;
const LINES_SHOWN: usize = 8;

/// The error says what went wrong.
pub fn line(line: &Line, folder: &Path, mut launcher: Vec<String>) -> Result<(), String> {
    launcher.extend(line.values("mpiexecarg").map(String::from));
    launcher.extend(["-n".into(), line.ranks.clone(), format!("./{}", line.program)]);
    let mut command = Command::new("timeout");
    // The launcher keeps the suite's limit. This one is for a launcher that does not.
    let seconds: u32 = line.option("timeLimit").and_then(|limit| limit.parse().ok()).unwrap_or(SECONDS);
    command.args(["-k", "10", &(seconds + 20).to_string()]).args(launcher).args(line.values("arg"));
    command.env("MPIEXEC_TIMEOUT", seconds.to_string());
    command.envs(line.values("env").filter_map(|setting| setting.split_once('=')));
    // Published names go there, apart from those of the other programs that are running.
    command.current_dir(folder).env("XDG_CACHE_HOME", folder).stdin(Stdio::null());
    let output = command.output().map_err(|failure| format!("cannot run timeout: {failure}"))?;
    let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    let is_verdict = |line: &str| line.trim().eq_ignore_ascii_case("no errors");
    let has_failed = !matches!(output.status.code(), Some(0 | TIMED_OUT));
    let passed = match line.option("resultTest") {
        Some("TestStatus" | "TestErrFatal") => has_failed,
        Some("TestStatusNoErrors") => {
            has_failed && output.status.code() != Some(OUT_OF_TIME) && said.lines().any(is_verdict)
        }
        _ => {
            let rest = said.lines().filter(|line| !line.trim().is_empty() && line.trim() != "Test Passed");
            output.status.success() && said.lines().any(is_verdict) && rest.into_iter().all(is_verdict)
        }
    };
    let shown = said.lines().take(LINES_SHOWN).map(|line| format!("\n    {}", line.escape_debug()));
    if passed { Ok(()) } else { Err(format!("    {}{}", output.status, String::from_iter(shown))) }
}
