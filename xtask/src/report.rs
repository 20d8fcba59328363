//! The counts, and the table that ends a run.

use std::fmt;
use std::time::Duration;

#[derive(Default)]
pub struct Report(pub Vec<Row>);

/// How one suite went.
#[derive(Default)]
pub struct Row {
    pub name: &'static str,
    pub time: Duration,
    pub passed: u64,
    pub failed: u64,
    pub skipped: bool,
    /// Why it was skipped, or which steps failed.
    pub notes: Vec<String>,
}

impl Row {
    pub fn new(name: &'static str) -> Self {
        Self { name, ..Self::default() }
    }

    pub fn fail(&mut self, why: String) {
        println!("FAILED: {why}");
        self.failed += 1;
        self.notes.push(why);
    }

    /// Counts a step by its log. One that reports no counts is one test, and one that failed is
    /// at least one failure, whatever it reported.
    pub fn count(&mut self, log: &str, outcome: anyhow::Result<()>) {
        let (passed, failed) = closing_counts(log).unwrap_or((outcome.is_ok().into(), 0));
        self.passed += passed;
        self.failed += failed;
        if let Err(error) = outcome {
            self.failed -= failed.min(1);
            self.fail(format!("{error:#}"));
        }
    }
}

/// A script's own `N passed, N failed`, or else the closing lines of Rust's tests and of pytest.
fn closing_counts(log: &str) -> Option<(u64, u64)> {
    let own_total = log.lines().rev().find_map(|line| {
        let (passed, failed) = line.strip_suffix(" failed")?.split_once(" passed, ")?;
        Some((passed.parse().ok()?, failed.parse().ok()?))
    });
    let closing_lines = log.lines().filter(|line| {
        line.starts_with("test result: ") || (line.starts_with('=') && line.contains(" in "))
    });
    own_total.or_else(|| closing_lines.map(counts).reduce(|a, b| (a.0 + b.0, a.1 + b.1)))
}

fn counts(line: &str) -> (u64, u64) {
    let words: Vec<_> = line.split([' ', ',', ';']).collect();
    let sum = |labels: &[&str]| {
        let pairs = words.windows(2).filter(|pair| labels.contains(&pair[1]));
        pairs.filter_map(|pair| pair[0].parse::<u64>().ok()).sum()
    };
    (sum(&["passed"]), sum(&["failed", "error", "errors"]))
}

impl Report {
    pub fn succeeded(&self) -> bool {
        self.0.iter().all(|row| row.failed == 0)
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{:<10}{:>8}{:>8}{:>8}", "suite", "seconds", "passed", "failed")?;
        for Row { name, time, passed, failed, .. } in &self.0 {
            writeln!(f, "{name:<10}{:>8}{passed:>8}{failed:>8}", time.as_secs())?;
        }
        for row in &self.0 {
            let verdict = if row.skipped { "skipped" } else { "failed" };
            for note in &row.notes {
                writeln!(f, "{} {verdict}: {note}", row.name)?;
            }
        }
        let passed: u64 = self.0.iter().map(|row| row.passed).sum();
        let failed: u64 = self.0.iter().map(|row| row.failed).sum();
        writeln!(f, "\n{passed} passed, {failed} failed")
    }
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    #[test]
    fn a_step_is_counted_by_its_closing_lines_and_its_outcome() {
        let rust = "test result: ok. 7 passed; 0 failed; 1 ignored; finished in 0.1s\n";
        let pytest = "===== 2 failed, 5 passed, 1 error in 80.1s (0:01:20) =====\n";
        for (log, ok, expected) in [
            (rust.repeat(2).as_str(), true, (14, 0)),
            (rust, false, (7, 1)),
            (pytest, false, (5, 3)),
            (&format!("{rust}9 passed, 0 failed\n"), true, (9, 0)),
            ("", true, (1, 0)),
            ("", false, (0, 1)),
        ] {
            let mut row = Row::new("suite");
            row.count(log, if ok { Ok(()) } else { Err(anyhow!("exit status: 1")) });
            assert_eq!((row.passed, row.failed), expected, "{log}");
        }
    }
}
