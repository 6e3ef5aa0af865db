//! The program as a user calls it, as far as that needs no MPI and measures nothing.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

/// A directory of the test's own, which may hold results.
fn directory(name: &str, results: Option<&str>) -> PathBuf {
    let directory = Path::new(env!("CARGO_TARGET_TMPDIR")).join("compare").join(name);
    let _ = fs::remove_dir_all(&directory);
    fs::create_dir_all(&directory).unwrap();
    if let Some(results) = results {
        fs::write(directory.join("results.json"), results).unwrap();
    }
    directory
}

/// Gives its status and all that it said. It finds no other program.
fn compare(directory: &Path, line: &str) -> (Option<i32>, String) {
    let mut command = Command::new(env!("CARGO_BIN_EXE_rma-compare"));
    command.env("PATH", directory).env("PEERS_DIR", directory).arg("--out").arg(directory);
    let output = command.args(line.split_whitespace()).output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn every_plot_is_drawn_from_the_json_alone() {
    let directory = directory("plots", Some(include_str!("invented/results.json")));
    assert_eq!(compare(&directory, "--redraw").0, Some(0));
    for (plot, texts) in [
        (
            "latency",
            &["put, shared memory", "rma-async", "Open MPI", "memcpy", "1 MiB", "10 µs"][..],
        ),
        ("programs", &["tiles", "tcp", "the fastest MPI", "2x"]),
        ("collectives", &["alltoall", "shared memory", "0.5x"]),
        ("bandwidth", &["10 GB/s", "memcpy"]),
        ("ratio", &["1x", "limit"]),
        ("overlap", &["receive, tcp", "MPICH", "100%"]),
        ("progress", &["8 B every 1 ms, shared memory", "interrupt p99"]),
        ("threads", &["shared", "16"]),
        ("runtime", &["multi p99", "single p50"]),
        ("waiting", &["nas-mg, class A", "none (manual)", "2 ms"]),
    ] {
        let svg = fs::read_to_string(directory.join(plot).with_extension("svg")).unwrap();
        assert!(
            svg.contains("#FFFFFF")
                && svg.contains("an &lt;invented&gt; CPU")
                && !svg.contains("NaN")
        );
        for text in texts {
            assert!(svg.lines().any(|line| line == *text), "{plot} lacks {text}");
        }
    }
}

#[test]
fn a_row_without_figures_makes_no_plot() {
    let row = r#"{"part":"sweep","transport":"shm","kernel":"put-lat","contestants":["rma"],"turns":[{}]}"#;
    let directory =
        directory("empty", Some(&format!(r#"{{"runs":[{{"machine":{{}},"records":[{row}]}}]}}"#)));
    assert_eq!(compare(&directory, "--redraw").0, Some(0));
    assert_eq!(fs::read_dir(directory).unwrap().count(), 1);
}

#[test]
fn a_damaged_file_is_named_and_left_alone() {
    let directory = directory("damaged", Some("{\"runs\":["));
    for line in ["--redraw", "core"] {
        let (status, said) = compare(&directory, line);
        assert!(status == Some(2) && said.contains("results.json: EOF"), "{said}");
    }
    assert_eq!(fs::read(directory.join("results.json")).unwrap(), b"{\"runs\":[");
}

#[test]
fn the_list_shows_who_would_run() {
    let (status, said) = compare(&directory("list", None), "--list sweep tcp get-lat 64MiB");
    assert_eq!((status, &*said), (Some(0), "sweep    tcp get-lat 67108864         rma mpich\n"));
}

#[test]
fn what_cannot_run_is_answered_with_the_reason() {
    let directory = directory("errors", None);
    for (line, answer) in [
        ("shm tcp", "no row has all of those words"),
        ("threads --peers-only", "no row"),
        ("--repeats 0", "not in 1.."),
        ("--against roof", "floor, goal"),
        ("sweep --sizes 8,lots", "such as 4096"),
        ("sweep --sizes 0", "at least 1"),
        ("waiting --delays 5", "with its unit"),
        ("waiting --class Z", "S, W, A"),
        ("--targets nowhere.tsv", "cannot read nowhere.tsv"),
        ("--redraw", "cannot read"),
        ("--redraw sweep", "cannot be used with"),
        ("core", "micromamba is missing"),
        ("threads shm", "unshare is missing"),
    ] {
        let (status, said) = compare(&directory, line);
        assert!(status == Some(2) && said.contains(answer), "{line}: {said}");
    }
}
