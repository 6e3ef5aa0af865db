//! Finds and runs the programs that cargo has built, and reads what they report.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Output, Stdio};

use serde_json::Value;

/// The program at `path` within cargo's output.
pub fn built(path: &str) -> PathBuf {
    let program = std::env::current_exe().unwrap().ancestors().nth(2).unwrap().join(path);
    assert!(program.exists(), "{path} is missing: build it with `cargo test --workspace --no-run`");
    program
}

/// A command that cannot hang, and that has none of the caller's settings.
pub fn watched(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new("timeout");
    command.args(["--kill-after=5", "120"]).arg(program).stdin(Stdio::null());
    for (name, _) in std::env::vars_os() {
        if ["RMA_", "FI_OFI_RXM_"].iter().any(|prefix| name.to_string_lossy().starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command
}

/// What each run of an example with `--json` in a command that succeeded has printed.
#[track_caller]
pub fn reports(output: Output) -> Vec<Value> {
    assert!(output.status.success(), "{output:?}");
    let reports = serde_json::Deserializer::from_slice(&output.stdout).into_iter();
    reports.collect::<Result<_, _>>().unwrap_or_else(|error| panic!("{error}: {output:?}"))
}

/// A watched command that runs `example` under `rma run`.
pub fn launched(example: &str, ranks: usize, transport: &str) -> Command {
    let mut command = watched(built("rma"));
    command.args(["run", "-n", &ranks.to_string(), "--transport", transport, "--"]);
    command.arg(built(&format!("examples/{example}")));
    command
}

/// The report of two ranks under `rma run --transport fabric`.
pub fn overlap_on_the_fabric(provider: &str) -> Value {
    let mut command = launched("overlap", 2, "fabric");
    command.args(["--small", "--json"]);
    reports(command.env("RMA_PROVIDER", provider).output().unwrap()).remove(0)
}

/// Whether a provider has rxm over it depends on the version of libfabric.
pub fn without_rxm(transport: &str) -> &str {
    transport.trim_end_matches(";ofi_rxm")
}

#[track_caller]
pub fn assert_verifies(report: &Value, ranks: usize, transport: &str) {
    let used = report["transport"].as_str().map(without_rxm);
    assert!(
        report["ranks"] == ranks && used == Some(transport) && report["verified"] == true,
        "{report} is not of {ranks} ranks over {transport}"
    );
}

/// Runs `kv-cache`, checks its report, and returns that.
pub fn kv_cache(transport: &str, provider: &str) -> serde_json::Value {
    let mut command = watched(built("examples/kv-cache"));
    command.args(["--small", "--json"]).env("RMA_TRANSPORT", transport);
    if transport == "fabric" {
        command.env("RMA_PROVIDER", provider);
    }
    let report = reports(command.output().unwrap()).remove(0);
    let count = |key: &str| report[key].as_u64().unwrap();
    assert!(report["verified"] == true && report["gb_per_s"].as_f64() > Some(0.0), "{report}");
    assert!(report["transport"].as_str().unwrap().starts_with(transport), "{report}");
    assert!((1..count("requests")).contains(&count("aborted")) && count("killed") == 4, "{report}");
    report
}
