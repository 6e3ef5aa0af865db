//! The contestants of a row take turns, and their answers are checked.

use std::process::Output;

use serde_json::Value;

use crate::record::{Record, Turn};
use crate::row::{Part, Row};
use crate::{Result, peers};

/// MPI fails now and then for reasons of its own. We get one attempt.
const PEER_ATTEMPTS: usize = 3;
const STDERR_SHOWN: usize = 160;

pub fn turns(
    row: &Row,
    repeats: u32,
    mut run: impl FnMut(&str) -> Result<Output>,
) -> Result<Record> {
    let mut turn = |_| -> Result<Turn> {
        row.contestants.iter().map(|who| Ok((who.clone(), sample(who, row, &mut run)?))).collect()
    };
    Ok(Record { row: row.clone(), turns: (0..repeats).map(&mut turn).collect::<Result<_>>()? })
}

/// That of the row, unless `who` is `set-up:kernel`, where MPI has a faster way to do the job.
pub fn kernel<'a>(who: &'a str, row: &'a Row) -> &'a str {
    who.split_once(':').map_or(&row.kernel, |(_, kernel)| kernel)
}

/// The lines of JSON among others.
pub fn json_lines(stdout: &[u8]) -> serde_json::Result<Vec<Value>> {
    let text = String::from_utf8_lossy(stdout);
    text.lines().filter(|line| line.starts_with('{')).map(serde_json::from_str).collect()
}

fn sample(
    who: &str,
    row: &Row,
    run: &mut impl FnMut(&str) -> Result<Output>,
) -> Result<Vec<Value>> {
    let mut attempts = if peers::setup(who).is_some() { PEER_ATTEMPTS } else { 1 };
    loop {
        let output = run(who)?;
        let lines = json_lines(&output.stdout).unwrap_or_default();
        if output.status.success() && !lines.is_empty() {
            return match lines.iter().find(|line| !answers(line, kernel(who, row), row)) {
                Some(line) => Err(format!("{who} answered another question: {line}").into()),
                None => Ok(lines),
            };
        }
        attempts -= 1;
        if attempts == 0 {
            let stderr = String::from_utf8_lossy(&output.stderr).trim().replace('\n', " ");
            let end: String =
                stderr.chars().skip(stderr.chars().count().saturating_sub(STDERR_SHOWN)).collect();
            let status =
                output.status.code().map_or(output.status.to_string(), |code| code.to_string());
            return Err(format!("{who} exited with {status}: {end}").into());
        }
    }
}

fn answers(line: &Value, kernel: &str, row: &Row) -> bool {
    if row.part == Part::Waiting {
        return line["verified"] == true && line["class"].as_str() == row.group.as_deref();
    }
    let unit = match kernel {
        "threads" => "puts/s",
        _ if kernel.starts_with("overlap") || kernel.starts_with("idle") => "%",
        _ => "ns",
    };
    line["kernel"] == kernel
        && row.size.is_some_and(|size| line["size"] == size)
        && line["unit"] == unit
        && line["value"].is_number()
}

#[cfg(test)]
mod tests {
    use std::os::unix::process::ExitStatusExt;
    use std::process::ExitStatus;

    use super::*;
    use crate::row::Transport;

    fn row() -> Row {
        Row::new(Part::Targets, Transport::Shm, "notify", &["rma", "mpich:pingpong"]).with_size(8)
    }

    fn output(code: i32, kernel: &str) -> Result<Output> {
        let stdout = format!(
            "a warning\n{{\"kernel\":\"{kernel}\",\"size\":8,\"value\":2.5,\"unit\":\"ns\"}}\n"
        );
        Ok(Output {
            status: ExitStatus::from_raw(code << 8),
            stdout: stdout.into(),
            stderr: "it\nbroke\n".into(),
        })
    }

    #[test]
    fn the_contestants_take_turns_and_mpi_may_try_again() {
        let mut order = String::new();
        let record = turns(&row(), 2, |who| {
            order += &who[..1];
            output(i32::from((2..=3).contains(&order.len())), kernel(who, &row()))
        });
        assert_eq!((order.as_str(), record.unwrap().figure("rma", "value")), ("rmmmrm", 2.5));
    }

    #[test]
    fn our_first_failure_is_an_error_and_so_is_mpis_third() {
        for (failing, runs) in [("rma", 1), ("mpich:pingpong", 4)] {
            let mut count = 0;
            let record = turns(&row(), 5, |who| {
                count += 1;
                output(i32::from(who == failing) * 124, kernel(who, &row()))
            });
            assert_eq!(
                record.unwrap_err().to_string(),
                format!("{failing} exited with 124: it broke")
            );
            assert_eq!(count, runs);
        }
    }

    #[test]
    fn an_answer_to_another_question_is_an_error() {
        let error = turns(&row(), 1, |_| output(0, "notify")).unwrap_err().to_string();
        assert!(error.starts_with("mpich:pingpong answered another question"), "{error}");
    }
}
