use serde_json::Value;

use super::{Over, errors_of, report, text_of};
use crate::run;

const ZETA_S: f64 = 8.5971775078648;
const ZETA_W: f64 = 10.362595087124;

#[track_caller]
fn solve(ranks: usize, over: Over, args: &[&str], zeta: f64) -> Value {
    let report = report("nas-cg", ranks, over, args);
    let number = |key: &str| report[key].as_f64().unwrap();
    assert!((number("zeta") / zeta - 1.0).abs() <= 1e-10 && report["verified"] == true, "{report}");
    assert!((0.0..=number("seconds")).contains(&number("wait_seconds")), "{report}");
    report
}

#[test]
fn class_s_verifies_over_shared_memory() {
    for ranks in [1, 2, 3, 4, 7] {
        solve(ranks, Over::Shm, &["--class", "S"], ZETA_S);
    }
}

#[test]
fn class_s_verifies_over_tcp() {
    for ranks in [1, 2, 4] {
        solve(ranks, Over::Tcp, &["--class", "S"], ZETA_S);
    }
}

#[test]
fn class_w_verifies_and_may_be_in_lower_case() {
    assert_eq!(solve(2, Over::Shm, &["--class", "w"], ZETA_W)["class"], "W");
}

#[test]
fn the_way_of_fetching_changes_no_bit_of_the_answer() {
    let usual = solve(3, Over::Shm, &[], ZETA_S);
    assert!(usual["aggregate"] == true && usual["overlap"] == true, "{usual}");
    for (over, flag, key) in
        [(Over::Shm, "--no-aggregate", "aggregate"), (Over::Tcp, "--no-overlap", "overlap")]
    {
        let report = solve(3, over, &[flag], ZETA_S);
        assert!(report[key] == false && report["zeta"] == usual["zeta"], "{report} after {usual}");
    }
}

#[test]
fn with_no_launcher_it_starts_two_ranks_and_reports_in_words() {
    let text = text_of(run("nas-cg", &[]));
    assert!(text.contains("2 over shm") && text.contains("verified  yes"), "{text}");
}

#[test]
fn an_unknown_class_is_refused_with_the_known_ones() {
    let errors = errors_of(run("nas-cg", &["--class", "Z"]));
    assert!(errors.contains("'Z'") && errors.contains("S, W, A"), "{errors}");
}
