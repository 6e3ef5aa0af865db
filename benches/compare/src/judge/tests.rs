use serde_json::json;

use super::*;
use crate::row::{Limits, Transport};

/// Each turn has a value and a transfer time for us, for Open MPI and for MPICH.
fn record(kernel: &str, floor: f64, turns: &[[(f64, f64); 3]]) -> Record {
    let row = Row::new(Part::Targets, Transport::Shm, kernel, &[OURS, "openmpi-sm", "mpich"]);
    let row = Row { limits: Some(Limits { floor, goal: 2.0 * floor }), ..row.with_size(8) };
    let lines = |(value, transfer)| vec![json!({ "value": value, "transfer_ns": transfer })];
    let turns =
        turns.iter().map(|turn| row.contestants.iter().cloned().zip(turn.map(lines)).collect());
    Record { turns: turns.collect(), row }
}

fn values(kernel: &str, floor: f64, turns: &[[f64; 3]]) -> Record {
    let turns: Vec<_> = turns.iter().map(|turn| turn.map(|value| (value, 1.0))).collect();
    record(kernel, floor, &turns)
}

fn printed(record: &Record, against: Against) -> String {
    let (status, report) = verdict(record, against);
    line(&record.row, status, &report)
}

#[test]
fn a_ratio_is_taken_within_each_turn_and_against_the_fastest_peer() {
    // The ratio of the medians would be 1.
    let record =
        values("put-lat", 1.5, &[[10.0, 15.0, 90.0], [20.0, 20.0, 90.0], [40.0, 80.0, 90.0]]);
    assert_eq!(
        printed(&record, Against::Floor),
        "ok    shm put-lat 8                1.50x (at least 1.5)  rma=20.0 openmpi-sm=20.0 mpich=90.0"
    );
    assert!(
        printed(&record, Against::Goal)
            .starts_with("SHORT shm put-lat 8                1.50x (at least 3) ")
    );
}

#[test]
fn the_median_of_an_even_number_of_turns_lies_between_the_middle_two() {
    let record = values("put-lat", 1.0, &[[10.0, 10.0, 90.0], [10.0, 20.0, 90.0]]);
    assert!(verdict(&record, Against::Floor).1.starts_with("1.50x"));
}

#[test]
fn overlap_counts_only_if_the_transfer_is_not_slow() {
    let overlap = |percent, ns| {
        verdict(
            &record("overlap-put", 85.0, &[[(percent, ns), (0.0, 100.0), (0.0, 400.0)]]),
            Against::Floor,
        )
    };
    assert_eq!(
        [overlap(85.0, 125.0).0, overlap(84.0, 50.0).0, overlap(99.0, 126.0).0],
        [Status::Holds, Status::Short, Status::Short]
    );
    assert!(
        overlap(99.0, 126.0).1.starts_with("99% (at least 85) in 1.26x the peer's time  rma=99.0")
    );
}

#[test]
fn idle_cpu_has_a_ceiling() {
    let idle =
        |percent| verdict(&values("idle-cpu", 1.0, &[[percent, 99.0, 99.0]]), Against::Floor);
    assert_eq!((idle(1.0).0, idle(1.1).0), (Status::Holds, Status::Short));
    assert!(idle(0.04).1.starts_with("0.0% (at most 1)  "));
}

#[test]
fn a_missing_figure_never_holds() {
    for who in [OURS, "openmpi-sm", "mpich"] {
        let mut record = values("put-lat", 1.0, &[[1.0, 9.0, 9.0]; 3]);
        record.turns[1].remove(who);
        assert_eq!(verdict(&record, Against::Floor).0, Status::Short);
    }
}

#[test]
fn a_row_without_a_limit_is_shown_and_not_counted() {
    let mut record = values("put-lat", 1.0, &[[10.0, 1.0, 1.0]]);
    record.row.limits = None;
    assert!(
        printed(&record, Against::Floor)
            .starts_with("-     shm put-lat 8                0.10x  rma=")
    );
    let count = |statuses: &[Status]| {
        summary(&statuses.iter().map(|&status| (&record.row, status)).collect::<Vec<_>>())
    };
    assert_eq!(count(&[Status::Measured]), "1 measured");
    assert_eq!(count(&[Status::Measured, Status::Holds]), "1 of 1 hold");
    assert_eq!(count(&[Status::Holds, Status::Error]), "1 of 2 hold; not: shm put-lat 8");
}
