//! `rma doctor`. Its sockets stay on loopback, and Debian's libfabric must be installed.

mod common;

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use common::{rma, run, shell};
use serde_json::{Value, json};

type Settings<'a> = &'a [(&'a str, &'a str)];

/// Runs `script` with nothing of our environment but `PATH`, so that no launcher shows through.
fn alone(script: &str, settings: Settings) -> Command {
    let mut command = shell(script);
    command.env_clear().env("PATH", std::env::var_os("PATH").unwrap());
    command.env("RMA_PROVIDER", "tcp").envs(settings.iter().copied());
    command
}

/// The exit status, and the text with single spaces for its line breaks and columns.
fn text(command: &mut Command) -> (i32, String) {
    let outcome = run(command);
    assert_eq!(outcome.stderr, "");
    (outcome.all().0, outcome.stdout.split_whitespace().collect::<Vec<_>>().join(" "))
}

/// The report, once it is seen to agree with the exit status and to have every key.
fn parsed(command: &mut Command) -> Value {
    let outcome = run(command);
    let report: Value = serde_json::from_str(&outcome.stdout).expect(&outcome.stderr);
    let is_healthy = report["problems"] == json!([]);
    assert_eq!((outcome.all().0, &report["healthy"]), ((!is_healthy).into(), &json!(is_healthy)));
    for (path, expected) in KEYS {
        let Some(value) = report.pointer(path).filter(|value| !value.is_null()) else {
            assert!(path.starts_with("/job"), "{path} is missing");
            continue;
        };
        for object in value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice) {
            let keys: Vec<_> = object.as_object().unwrap().keys().map(String::as_str).collect();
            assert_eq!(keys.join(" "), expected);
        }
    }
    report
}

const ROUTE: &str = "address control_address domain error provider reason transport";
const KEYS: [(&str, &str); 17] = [
    (
        "",
        "across_hosts advice healthy interfaces job launcher libfabric limits nics one_host \
         problems providers self_test settings",
    ),
    ("/libfabric", "error file version"),
    ("/providers", "address domain name"),
    ("/interfaces", "address default_route name"),
    ("/nics", "flaw gbit_per_s link name numa_node provider used_by"),
    ("/job", "failed_links hosts ranks timings"),
    ("/job/timings", "gb_per_s latency_us links transport"),
    ("/job/hosts", "gb_per_s health interfaces latency_us name ranks transport"),
    ("/settings", "name value"),
    ("/launcher", "error name"),
    ("/one_host", ROUTE),
    ("/across_hosts", ROUTE),
    ("/limits", "cgroup_memory_bytes heap_bytes memlock_bytes open_files_hard open_files_soft"),
    ("/self_test", "fabric shm tcp"),
    ("/self_test/tcp", "error status transport"),
    ("/self_test/shm", "error status transport"),
    ("/self_test/fabric", "error status transport"),
];

fn report(settings: Settings) -> Value {
    parsed(&mut alone("exec $0 doctor --json", settings))
}

#[track_caller]
fn assert_has(value: impl ToString, parts: &[&str]) {
    let text = value.to_string();
    for part in parts {
        assert!(text.contains(part), "no {part:?} in {text}");
    }
}

#[test]
fn a_healthy_host_is_reported_in_both_forms() {
    let (status, text) = text(&mut alone("exec $0 doctor", &[]));
    assert_eq!(status, 0, "{text}");
    assert_has(&text, &["libfabric.so.1", "lo (127.0.0.1", "RMA_PROVIDER=tcp", "launcher none"]);
    assert_has(&text, &["one host shared memory", "across hosts tcp", "result healthy"]);
    assert_has(&text, &["self-test shm passed tcp passed fabric:tcp"]);

    let report = report(&[("RMA_HEAP_LIMIT", "64k"), ("RMA_PEER_QUOTA", "64k")]);
    assert_eq!(report["healthy"], true, "{report}");
    assert_eq!(report["limits"]["heap_bytes"], 65536);
    assert_eq!(report["one_host"]["transport"], "shm");
    assert_eq!(report["across_hosts"]["transport"], "fabric");
    assert_eq!(report["self_test"]["shm"]["status"], "passed");
    assert_has(&report["self_test"]["fabric"], &["passed", "fabric:tcp"]);
}

#[test]
fn the_help_names_every_key() {
    let help = run(&mut rma("doctor --help")).stdout;
    for (_, keys) in KEYS {
        assert_has(&help, &keys.split(' ').collect::<Vec<_>>());
    }
}

#[test]
fn a_host_without_libfabric_is_healthy_until_a_setting_asks_for_it() {
    // The loader gives up at the first file of that name.
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("no-libfabric");
    fs::create_dir_all(&folder).unwrap();
    fs::write(folder.join("libfabric.so.1"), "").unwrap();
    let bare = [("LD_LIBRARY_PATH", folder.to_str().unwrap()), ("RMA_PROVIDER", "")];

    let (status, text) = text(&mut alone("exec $0 doctor", &bare));
    assert_eq!(status, 0, "{text}");
    assert_has(text, &["apt install libfabric1", "across hosts TCP on", "tcp passed"]);
    assert_eq!(report(&bare)["self_test"]["fabric"]["status"], "skipped");
    for wish in [("RMA_TRANSPORT", "fabric"), ("RMA_PROVIDER", "tcp")] {
        assert_has(&report(&[bare[0], bare[1], wish])["problems"], &["apt install libfabric1"]);
    }
    let named = report(&[bare[0], bare[1], ("RMA_INTERFACE", "lo"), ("RMA_ENCRYPTION", "on")]);
    assert_has(&named["across_hosts"], &["127.0.0.1", r#""transport":"tcp""#]);
    assert_has(&named["self_test"]["tcp"], &["passed", "tcp:tls"]);
    assert_has(
        &report(&[bare[0], bare[1], ("RMA_INTERFACE", "nowhere0")])["problems"],
        &["nowhere0"],
    );
}

#[test]
fn a_setting_that_is_bad_or_cannot_be_honoured_is_the_one_problem() {
    for (name, value, hint) in [
        ("RMA_LIBFABRIC", "/no/such/libfabric.so", "/no/such/libfabric.so"),
        ("RMA_PROVIDER", "pigeon", "RMA_PROVIDER can be"),
        ("RMA_INTERFACE", "nowhere0", "RMA_INTERFACE=nowhere0"),
        ("FI_PROVIDER", "pigeon", "FI_PROVIDER=pigeon"),
        ("RMA_TRANSPORT", "udp", "auto, shm, tcp, fabric"),
        ("RMA_HEAP_LIMIT", "lots", "512MiB"),
        ("RMA_PROGRESS_PLACE", "garden", "thread, runtime, manual"),
    ] {
        let problems = &report(&[(name, value)])["problems"];
        assert_eq!(problems.as_array().unwrap().len(), 1, "{problems}");
        assert_has(problems, &[name, hint]);
    }
    let (status, text) = text(&mut alone("exec $0 doctor", &[("RMA_SPIN", "50")]));
    assert_eq!((status, text.matches("such as 50us").count()), (1, 1), "{text}");
    assert_has(text, &["shm FAILED: see problem 1", "NOT healthy"]);
}

#[test]
fn settings_are_read_as_people_type_them() {
    let loose = [("RMA_PROVIDER", " TCP "), ("RMA_TRANSPORT", "Fabric\r"), ("RMA_INTERFACE", "LO")];
    let report = report(&loose);
    assert_eq!(report["healthy"], true, "{report}");
    assert_has(&report["one_host"]["provider"], &["tcp"]);
    assert_eq!(report["across_hosts"]["control_address"], "127.0.0.1");
    assert_has(&report["advice"], &["loopback"]);
    assert_eq!(report["settings"][1], json!({"name": "RMA_PROVIDER", "value": " TCP "}));
}

#[test]
fn unusual_settings_that_are_valid_pass() {
    for setting in [
        ("RMA_PROGRESS_PLACE", "runtime"),
        ("RMA_PROGRESS_PLACE", "manual"),
        ("RMA_QUEUE_LIMIT", "1"),
        ("RMA_EAGER_LIMIT", "0"),
        ("RMA_TRANSPORT", "shm"),
    ] {
        let report = report(&[setting]);
        assert_eq!(report["problems"], json!([]), "{setting:?}");
        assert_eq!(report["across_hosts"]["error"].is_string(), setting.1 == "shm");
    }
}

#[test]
fn few_files_bring_advice_and_too_few_a_problem() {
    let report = parsed(&mut alone("ulimit -n 300; ulimit -Sn 200; exec $0 doctor --json", &[]));
    assert_has(&report["limits"], &[r#""open_files_soft":200"#, r#""open_files_hard":300"#]);
    assert_has(&report["advice"], &["`ulimit -n 300`"]);
    assert_eq!(report["healthy"], true, "{report}");
    let report = parsed(&mut alone("ulimit -n 10; exec $0 doctor --json", &[]));
    assert_has(&report["problems"], &["ulimit -n"]);
}

#[test]
fn the_best_provider_is_chosen_and_only_rdma_minds_a_low_memlock() {
    let script = "ulimit -l 64; exec $0 doctor --json";
    let stand_in = rma_fabric_stand_in::path();
    let settings = [
        ("RMA_LIBFABRIC", stand_in.to_str().unwrap()),
        ("RMA_PROVIDER", ""),
        ("RMA_TRANSPORT", "fabric"),
    ];
    let rdma = parsed(&mut alone(script, &settings));
    assert_has(&rdma["providers"], &["cxi", "efa"]);
    assert_eq!(rdma["across_hosts"]["provider"], "cxi");
    assert_has(&rdma["self_test"]["fabric"], &["passed", "fabric:cxi"]);
    assert_has(&rdma["advice"], &["64 KiB", "ulimit -l"]);

    let tcp = parsed(&mut alone(script, &[]));
    assert_eq!(tcp["limits"]["memlock_bytes"], 65536);
    assert!(!tcp["advice"].to_string().contains("ulimit -l"), "{tcp}");
}

#[test]
fn advice_on_rxm_ends_once_it_is_taken() {
    let (name, rxm) = ("FI_OFI_RXM_MSG_RX_SIZE", ("RMA_PROVIDER", "tcp;ofi_rxm"));
    assert_has(&report(&[rxm])["advice"], &[name]);
    assert!(!report(&[rxm, (name, "128")])["advice"].to_string().contains(name));
}

#[test]
fn a_launcher_is_named_and_its_ticket_is_not_shown() {
    let launched = parsed(&mut alone("exec $0 run -n 1 $0 doctor --json", &[]));
    assert_eq!(launched["launcher"]["name"], "rma");
    assert!(!launched.to_string().contains("RMA_LAUNCHER"), "{launched}");

    let settings = [("PMI_FD", "99"), ("PMI_RANK", "0"), ("PMI_SIZE", "2")];
    assert_has(&report(&settings)["problems"], &["PMI_FD"]);
    let pmi = parsed(&mut alone("exec $0 doctor --json --host-only", &settings));
    assert_eq!(pmi["launcher"], json!({"name": "pmi1", "error": null}));
    assert_has(&report(&[("OMPI_COMM_WORLD_SIZE", "4")])["problems"], &["srun --mpi=pmix"]);
}

#[test]
fn each_nic_is_shown_with_its_speed_and_its_users_or_its_flaw() {
    let stand_in = rma_fabric_stand_in::path();
    let settings = [("RMA_LIBFABRIC", stand_in.to_str().unwrap()), ("RMA_PROVIDER", "verbs")];
    let report = report(&settings);
    let nic = |name: &str| {
        report["nics"].as_array().unwrap().iter().find(|nic| nic["name"] == name).unwrap()
    };
    assert_has(nic("mlx5_2"), &[r#""gbit_per_s":100"#, "InfiniBand", "one in 4 of the ranks"]);
    assert_has(nic("iwarp"), &["it is iWARP", r#""used_by":null"#]);
    assert_eq!(nic("front")["used_by"], Value::Null);
    assert_has(
        text(&mut alone("exec $0 doctor", &settings)).1,
        &["mlx5_2", "100 Gbit/s", "link is down"],
    );
}

/// Six ranks on three hosts, each of which runs `before` first.
fn job(before: &str, options: &str) -> Command {
    let rank = format!("export RMA_HOST_ID=n$((RMA_RANK / 2)); {before} exec $0 doctor {options}");
    alone(
        &format!("exec $0 run -n 6 -- sh -c '{rank}' $0"),
        &[("RMA_PROVIDER", ""), ("RMA_INTERFACE", "lo")],
    )
}

#[test]
fn under_a_launcher_rank_0_reports_on_the_whole_job() {
    let report = parsed(&mut job("", "--json"));
    let found = &report["job"];
    assert_eq!(
        (&report["healthy"], &found["ranks"], &found["failed_links"]),
        (&json!(true), &json!(6), &json!(0)),
        "{report}"
    );
    let each = |list: &str, key: &str| {
        Value::from_iter(found[list].as_array().unwrap().iter().map(|it| it[key].clone()))
    };
    assert_eq!(each("timings", "transport"), json!(["shm", "tcp"]));
    assert_eq!(each("timings", "links"), json!([3, 15]));
    assert_eq!(each("hosts", "name"), json!(["n0", "n1", "n2"]));
    assert_eq!(each("hosts", "ranks"), json!([[0, 1], [2, 3], [4, 5]]));

    let (status, text) = text(&mut job("", ""));
    assert_eq!((status, text.matches("result healthy").count()), (0, 1), "{text}");
    assert_has(
        text,
        &["ranks 6, hosts 3, links passed 18, links failed 0", "latency shm:", "GB/s"],
    );
}

#[test]
fn a_setting_that_fails_on_one_host_names_that_host() {
    let outcome = run(&mut job("[ $RMA_HOST_ID != n1 ] || RMA_INTERFACE=nowhere0;", ""));
    assert_eq!(outcome.status, Some(1));
    let words = (outcome.stdout + &outcome.stderr).split_whitespace().collect::<Vec<_>>().join(" ");
    assert_has(words, &["host n1", "RMA_INTERFACE is nowhere0"]);
}

#[test]
fn a_library_that_never_loads_does_not_hang_the_doctor() {
    let fifo = Path::new(env!("CARGO_TARGET_TMPDIR")).join("silent-libfabric");
    let script = r#"rm -f "$RMA_LIBFABRIC"; mkfifo "$RMA_LIBFABRIC"; exec $0 doctor --json"#;
    let report = parsed(&mut alone(script, &[("RMA_LIBFABRIC", fifo.to_str().unwrap())]));
    assert_has(&report["problems"], &["loading libfabric", "did not finish"]);
    assert_eq!(report["self_test"]["shm"]["status"], "passed");
}

#[test]
fn a_closed_output_keeps_the_verdict_and_a_full_one_is_an_error() {
    let (_, writer) = std::io::pipe().unwrap();
    assert_eq!(run(alone("exec $0 doctor", &[]).stdout(writer)).all(), (0, "", ""));
    assert_eq!(run(&mut alone("exec $0 doctor >&-", &[])).all(), (0, "", ""));
    let full = run(alone("exec $0 doctor", &[]).stdout(File::create("/dev/full").unwrap()));
    assert!(full.status == Some(1) && full.stderr.contains("cannot write"), "{full:?}");
}
