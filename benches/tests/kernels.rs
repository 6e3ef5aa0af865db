//! Every kernel runs, passes its own checks and answers in the agreed form. No figure is judged.

use std::process::{Command, Output};

fn bench(args: &[&str]) -> Output {
    Command::new("timeout")
        .args(["120", env!("CARGO_BIN_EXE_rma-bench")])
        .args(args)
        .output()
        .unwrap()
}

#[test]
fn every_kernel_checks_out_at_odd_sizes() {
    let timed = [
        "put-lat",
        "get-lat",
        "fetch-add",
        "notify",
        "pingpong",
        "fence",
        "pscw",
        "lock",
        "alloc",
        "alloc-cold",
        "pipe-rate",
        "busy-target",
    ]
    .map(|name| (name, "ns"));
    let shares = ["overlap-put", "overlap-recv", "idle-cpu"].map(|name| (name, "%"));
    for (kernel, unit) in timed.into_iter().chain(shares) {
        for size in [3, 300_001] {
            let output = bench(&[kernel, &size.to_string()]);
            assert!(output.status.success(), "{kernel} {size}: {output:?}");
            let line: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            assert!(
                line["kernel"] == kernel && line["size"] == size && line["unit"] == unit,
                "{line}"
            );
            assert!(
                line["value"].is_number()
                    && line["transfer_ns"].is_number() == kernel.starts_with("overlap")
            );
        }
    }
}

#[test]
fn the_bulk_kernels_check_out_with_and_without_a_batch() {
    for kernel in ["put-rate", "put-rate-unbatched", "get-rate", "put-strided", "accumulate"] {
        for size in [3, 1029] {
            let output = bench(&[kernel, &size.to_string()]);
            assert!(output.status.success(), "{kernel} {size}: {output:?}");
            let line: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
            assert!(line["kernel"] == kernel && line["unit"] == "ns" && line["value"].is_number());
        }
    }
}

#[test]
fn the_threads_kernel_reports_each_policy_and_count() {
    let output = bench(&["threads", "8"]);
    assert!(output.status.success(), "{output:?}");
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let lines: Vec<serde_json::Value> = lines.map(Result::unwrap).collect();
    assert_eq!(lines.len(), 15);
    assert!(lines[14]["policy"] == "dedicated" && lines[14]["threads"] == 16);
    assert!(lines.iter().all(|line| line["value"].is_u64() && line["fds"].as_u64() > Some(0)));
}

#[test]
fn the_trace_kernel_reports_each_trace_and_fit() {
    let output = bench(&["alloc-trace", "5000"]);
    assert!(output.status.success(), "{output:?}");
    let lines = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    let lines: Vec<serde_json::Value> = lines.map(Result::unwrap).collect();
    assert_eq!(lines.len(), 9);
    assert!(lines[4]["trace"] == "irregular" && lines[4]["fit"] == "best");
    assert!(lines.iter().all(|line| (0.0..1.0).contains(&line["fragmentation"].as_f64().unwrap())));
}

#[test]
fn the_kernels_of_many_operations_report_time_and_memory() {
    for kernel in ["many-puts", "many-receives", "many-sends", "many-regions"] {
        let output = bench(&[kernel, "3001"]);
        assert!(output.status.success(), "{kernel}: {output:?}");
        let line: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(line["kernel"] == kernel && line["value"].is_number() && line["bytes"].is_u64());
    }
}

#[test]
fn an_unknown_kernel_is_answered_with_the_known_ones() {
    let output = bench(&["put", "8"]);
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("put-lat, get-lat")
    );
}
