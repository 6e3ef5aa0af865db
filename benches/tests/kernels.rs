//! Every kernel runs, passes its own checks and answers in the agreed form. No figure is judged.

use std::process::{Command, Output};

fn command(args: &[&str]) -> Command {
    let mut command = Command::new("timeout");
    command.args(["120", env!("CARGO_BIN_EXE_rma-bench")]).args(args);
    command
}

fn bench(args: &[&str]) -> Output {
    command(args).output().unwrap()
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
        "call-lat",
        "call-rate",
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
fn the_programs_and_the_collectives_check_out_on_both_transports() {
    let programs =
        [("transpose", 74), ("sort", 5001), ("stencil-z", 5), ("tiles", 19), ("flag", 8)];
    let collectives =
        ["barrier", "allreduce", "broadcast", "allgather", "alltoall"].map(|name| (name, 200_001));
    for ((kernel, size), transport) in
        programs.into_iter().chain(collectives).flat_map(|it| [(it, "shm"), (it, "tcp")])
    {
        let output =
            command(&[kernel, &size.to_string()]).env("RMA_TRANSPORT", transport).output().unwrap();
        assert!(output.status.success(), "{kernel} on {transport}: {output:?}");
        let line: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(line["kernel"] == kernel && line["size"] == size && line["value"].is_number());
    }
}

#[test]
fn the_kernels_on_the_programs_own_memory_check_out() {
    for kernel in ["pages-get", "pages-put", "file-get", "file-socket"] {
        let output = bench(&[kernel, "1029"]);
        assert!(output.status.success(), "{kernel}: {output:?}");
        let line: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(line["kernel"] == kernel && line["unit"] == "ns" && line["value"].is_number());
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

#[test]
fn percentiles_come_on_either_runtime_and_the_stamps_still_check_out() {
    for args in [
        &["memcpy", "1.5k", "--percentiles"][..],
        &["pingpong", "1536", "--percentiles", "--runtime", "multi"],
        &["paused", "1536B", "--pause", "5ms", "--runtime", "unpinned"],
    ] {
        let output = bench(args);
        assert!(output.status.success(), "{args:?}: {output:?}");
        let line: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert!(line["kernel"] == args[0] && line["size"] == 1536, "{line}");
        assert!(line["p50_ns"].as_f64().unwrap() <= line["p99_ns"].as_f64().unwrap());
        assert_eq!(line["cpu_percent"].is_number(), args[0] == "paused");
    }
}

#[test]
fn with_no_kernel_there_is_a_table_and_no_bar_in_a_pipe() {
    let output = bench(&["--max-size", "1"]);
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    let text = String::from_utf8(output.stdout).unwrap();
    let rows: Vec<_> = text.lines().filter(|line| !line.starts_with('#')).collect();
    assert!(rows.len() == 1 && rows[0].starts_with("1 ") && text.contains("# fence"), "{text}");
}

#[test]
fn bad_arguments_are_answered_with_what_is_wrong() {
    for (args, answer) in [
        (&["put-lat"][..], "<SIZE>"),
        (&["put-lat", "lots"], "such as 4096"),
        (&["put-lat", "8", "--runtime", "many"], "single, unpinned, multi"),
        (&["put-lat", "8", "--pause", "1ms"], "only for the kernels `paused`"),
        (&["put-lat", "8", "--max-size", "1k"], "cannot be used with"),
        (&["paused", "8", "--pause", "5"], "with its unit"),
        (&["idle-cpu", "8", "--percentiles"], "no percentiles"),
        (&["transpose", "7"], "even order"),
        (&["--max-size", "0"], "at least 1"),
    ] {
        let output = bench(args);
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(answer), "{args:?}: {error}");
    }
}
