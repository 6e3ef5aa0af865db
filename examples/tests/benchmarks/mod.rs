//! The examples that are public benchmarks with known answers.

mod cholesky;
mod gups;
mod hashtable;
mod nas_cg;
mod nas_mg;

use std::process::Output;

use serde_json::Value;

use crate::programs::{launched, reports};

#[derive(Clone, Copy)]
enum Over {
    Shm,
    Tcp,
}

/// The one report of a job, which is checked to have run as asked.
#[track_caller]
fn report(example: &str, ranks: usize, over: Over, args: &[&str]) -> Value {
    let transport = match over {
        Over::Shm => "shm",
        Over::Tcp => "tcp",
    };
    let mut command = launched(example, ranks, transport);
    let output = command.args(args).arg("--json").output().unwrap();
    assert_eq!(String::from_utf8_lossy(&output.stdout).lines().count(), 1, "{output:?}");
    let report = reports(output).remove(0);
    assert_eq!(report["ranks"], ranks, "{report}");
    assert_eq!(report["transport"], transport, "{report}");
    report
}

#[track_caller]
fn text_of(output: Output) -> String {
    assert!(output.status.success(), "{output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// What a job said that failed in good order: with no panic, signal or timeout.
#[track_caller]
fn errors_of(output: Output) -> String {
    assert!(matches!(output.status.code(), Some(1 | 2)) && output.stdout.is_empty(), "{output:?}");
    let errors = String::from_utf8(output.stderr).unwrap();
    assert!(!errors.contains("panicked"), "{errors}");
    errors
}
