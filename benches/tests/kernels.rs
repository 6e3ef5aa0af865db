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
        "alloc",
        "alloc-cold",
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
fn an_unknown_kernel_is_answered_with_the_known_ones() {
    let output = bench(&["put", "8"]);
    assert!(
        !output.status.success()
            && String::from_utf8_lossy(&output.stderr).contains("put-lat, get-lat")
    );
}
