use serde_json::Value;

use super::{Over, errors_of, report, text_of};
use crate::programs::launched;
use crate::run;

const NORM_S: f64 = 0.5307707005734e-4;
const NORM_W: f64 = 0.6467329375339e-5;

#[track_caller]
fn solve(ranks: usize, over: Over, args: &[&str], norm: f64) -> Value {
    let report = report("nas-mg", ranks, over, args);
    let number = |key: &str| report[key].as_f64().unwrap();
    assert!((number("norm") / norm - 1.0).abs() <= 1e-8 && report["verified"] == true, "{report}");
    assert!((0.0..=number("seconds")).contains(&number("wait_seconds")), "{report}");
    report
}

#[test]
fn class_s_verifies_with_the_same_bits_however_the_halos_move() {
    for ranks in [1, 2, 4, 8] {
        let usual = solve(ranks, Over::Shm, &["--class", "S"], NORM_S);
        let over_tcp = solve(ranks, Over::Tcp, &[], NORM_S);
        let in_turn = solve(ranks, Over::Shm, &["--no-overlap"], NORM_S);
        assert!(usual["overlap"] == true && in_turn["overlap"] == false, "{usual} {in_turn}");
        assert_eq!([&over_tcp["norm"], &in_turn["norm"]], [&usual["norm"]; 2], "{ranks} ranks");
    }
}

#[test]
fn class_w_verifies_and_may_be_in_lower_case() {
    assert_eq!(solve(8, Over::Shm, &["--class", "w"], NORM_W)["class"], "W");
    solve(2, Over::Tcp, &["--class", "W", "--no-overlap"], NORM_W);
}

#[test]
fn with_no_launcher_it_starts_two_ranks_and_reports_in_words() {
    let text = text_of(run("nas-mg", &[]));
    assert!(text.contains("2 over shm") && text.contains("verified  yes"), "{text}");
}

#[test]
fn other_numbers_of_ranks_are_refused_with_the_right_ones() {
    for ranks in [3, 16] {
        let errors = errors_of(launched("nas-mg", ranks, "shm").output().unwrap());
        assert!(errors.contains(&format!("1, 2, 4 or 8 ranks, not on {ranks}")), "{errors}");
    }
}

#[test]
fn an_unknown_class_is_refused_with_the_known_ones() {
    let errors = errors_of(run("nas-mg", &["--class", "Z"]));
    assert!(errors.contains("'Z'") && errors.contains("S, W, A"), "{errors}");
}

#[test]
fn grids_that_are_too_large_for_the_heap_are_an_error() {
    let mut command = launched("nas-mg", 2, "shm");
    command.args(["--class", "W"]).env("RMA_HEAP_LIMIT", "12m");
    let errors = errors_of(command.output().unwrap());
    assert!(errors.contains("raise RMA_HEAP_LIMIT"), "{errors}");
}
