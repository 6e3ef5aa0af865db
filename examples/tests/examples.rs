//! The examples, run as a user runs them. `cargo test` builds them beside this test.

mod benchmarks;
mod blob_store;
mod programs;

use std::path::PathBuf;
use std::process::Output;

use blob_store::protocol;
use programs::{assert_verifies, built, launched, overlap_on_the_fabric, reports, watched};

fn run(example: &str, args: &[&str]) -> Output {
    watched(built(&format!("examples/{example}"))).args(args).output().unwrap()
}

fn report(args: &[&str]) -> serde_json::Value {
    reports(run("overlap", args)).remove(0)
}

#[test]
fn the_first_program_in_the_readme_is_hello_and_runs() {
    let readme = include_str!("../../README.md");
    let block = readme.split("```rust\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(block, include_str!("../hello.rs"));
    let output = run("hello", &[]);
    let text = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && text.contains("from rank 0") && text.contains("from rank 1"),
        "{output:?}"
    );
}

#[test]
fn the_first_program_on_services_is_table_and_runs() {
    let page = include_str!("../../docs/services.md");
    let block = page.split("```rust\n").nth(1).unwrap().split("```").next().unwrap();
    assert_eq!(block, include_str!("../table.rs"));
    let output = run("table", &[]);
    assert!(output.status.success(), "{output:?}");
}

#[test]
fn matmul_is_right_on_any_number_of_ranks() {
    for (ranks, transport) in [(1, "shm"), (3, "shm"), (4, "tcp")] {
        let output = launched("matmul", ranks, transport).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert_eq!(
            String::from_utf8_lossy(&output.stdout),
            "the product of two matrices of order 300 is right\n"
        );
    }
}

#[track_caller]
fn assert_halo_matches(output: Output, ranks: usize) {
    assert!(output.status.success(), "{output:?}");
    let line =
        format!("100 steps in a world of {ranks} match a serial run: the mean is 41.453915\n");
    assert_eq!(String::from_utf8_lossy(&output.stdout), line);
}

#[test]
fn halo_starts_two_ranks_and_matches_a_serial_run() {
    assert_halo_matches(run("halo", &[]), 2);
}

#[test]
fn halo_matches_with_strips_that_are_short_or_empty() {
    // Of the 60 rows, the last of 7 ranks has fewer and the last of 11 none. 61 have one each, or none.
    for ranks in [1, 3, 7, 11, 61] {
        assert_halo_matches(launched("halo", ranks, "shm").output().unwrap(), ranks);
    }
}

#[test]
fn halo_matches_over_the_fabric() {
    for ranks in [1, 2, 4] {
        let mut command = launched("halo", ranks, "fabric");
        command.env("RMA_PROVIDER", "tcp").env("FI_OFI_RXM_MSG_RX_SIZE", "128");
        assert_halo_matches(command.output().unwrap(), ranks);
    }
}

#[test]
fn kv_cache_verifies_while_requests_are_aborted_and_workers_are_killed() {
    for transport in ["shm", "tcp", "fabric"] {
        let report = programs::kv_cache(transport, "tcp");
        assert!(report["quarantined"] == 0 || transport == "fabric", "{report}");
    }
}

#[test]
fn kv_cache_aborts_its_first_request_and_needs_at_least_one() {
    let report = reports(run("kv-cache", &["--small", "--json", "--requests", "1"])).remove(0);
    assert!(
        report["verified"] == true && report["aborted"] == 1 && report["transport"] == "shm",
        "{report}"
    );
    let output = run("kv-cache", &["--requests", "0"]);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && errors.contains("--requests"), "{errors}");
}

#[test]
fn overlap_starts_two_ranks_and_verifies() {
    let report = report(&["--small", "--json"]);
    assert_verifies(&report, 2, "shm");
    assert!(
        ["blocking_s", "overlapped_s", "speedup"]
            .iter()
            .all(|key| report[key].as_f64().unwrap() > 0.0)
    );
}

#[test]
fn overlap_verifies_over_the_fabric() {
    assert_verifies(&overlap_on_the_fabric("tcp"), 2, "fabric:tcp");
}

#[test]
fn overlap_draws_a_timeline() {
    let text = String::from_utf8(run("overlap", &["--small"]).stdout).unwrap();
    assert!(text.contains("dots are waiting") && text.contains("verified: both match"), "{text}");
}

#[test]
fn overlap_takes_a_file_of_any_length() {
    let path = PathBuf::from(env!("CARGO_TARGET_TMPDIR")).join("overlap input");
    for len in [0, 1, 1 << 20, (2 << 20) + 7] {
        std::fs::write(&path, (0..len).map(|index| (index % 253) as u8).collect::<Vec<_>>())
            .unwrap();
        assert_eq!(
            report(&["--json", "--file", path.to_str().unwrap()])["verified"],
            true,
            "{len} bytes"
        );
    }
}

#[test]
fn overlap_names_a_file_that_it_cannot_read_once() {
    let output = run("overlap", &["--file", "no such file"]);
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(!output.status.success() && errors.contains("cannot read no such file"), "{errors}");
    assert_eq!(errors.matches("overlap:").count(), 1, "{errors}");
}
