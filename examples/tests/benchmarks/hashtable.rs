use super::{Over, errors_of, report, text_of};
use crate::programs::launched;
use crate::run;

/// Checks that every key is found, and gives the number that went into a heap.
#[track_caller]
fn fill(ranks: usize, over: Over, inserts: usize, args: &[&str]) -> u64 {
    let count = inserts.to_string();
    let report = report("hashtable", ranks, over, &[&["--inserts", &count], args].concat());
    assert_eq!(report["found"], inserts * ranks, "{report}");
    assert_eq!(report["inserts_per_s"].as_f64().unwrap() > 0.0, inserts > 0, "{report}");
    report["collisions"].as_u64().unwrap()
}

#[test]
fn every_key_is_found_and_as_many_collide_on_any_number_of_ranks() {
    const KEYS: usize = 8400;
    let serial = fill(1, Over::Shm, KEYS, &[]);
    // With a slot for each key, a share of 1 / e is expected.
    assert!((KEYS / 3..KEYS * 2 / 5).contains(&(serial as usize)), "{serial}");
    for (over, counts) in [(Over::Shm, [2, 3, 7]), (Over::Tcp, [1, 2, 3])] {
        for ranks in counts {
            assert_eq!(fill(ranks, over, KEYS / ranks, &[]), serial, "{ranks} ranks");
        }
    }
}

#[test]
fn a_rank_may_insert_one_key_or_none() {
    for inserts in [0, 1] {
        for (ranks, over) in [(1, Over::Shm), (5, Over::Shm), (2, Over::Tcp)] {
            fill(ranks, over, inserts, &[]);
        }
    }
}

#[test]
fn nothing_is_lost_when_all_keys_race_for_one_slot() {
    assert_eq!(fill(4, Over::Shm, 500, &["--slots", "1"]), 1999);
    assert_eq!(fill(3, Over::Tcp, 100, &["--slots", "1"]), 299);
}

#[test]
fn with_no_launcher_it_starts_two_ranks_and_reports_in_words() {
    let text = text_of(run("hashtable", &["--inserts", "1000"]));
    assert!(text.contains("2 over shm") && text.contains("2000 of 2000"), "{text}");
}

#[test]
fn a_bad_number_is_refused_with_the_cause() {
    for (flag, number, cause) in [
        ("--inserts", "many", "whole number"),
        ("--inserts", "-1", "whole number"),
        ("--inserts", "1000000000000000", "heap"),
        ("--inserts", "1000000000000000000", "address space"),
        ("--inserts", "18446744073709551615", "address space"),
        ("--inserts", "18446744073709551616", "whole number"),
        ("--slots", "0", "zero"),
        ("--slots", "18446744073709551615", "address space"),
    ] {
        let errors = errors_of(run("hashtable", &[flag, number]));
        assert!(errors.contains(cause), "{flag} {number}: {errors}");
    }
}

#[test]
fn every_rank_says_that_the_table_is_too_large_for_its_heap() {
    let mut command = launched("hashtable", 3, "shm");
    command.args(["--inserts", "1000000"]).env("RMA_HEAP_LIMIT", "16m");
    let errors = errors_of(command.output().unwrap());
    assert_eq!(errors.matches("for 3000000 keys is too large").count(), 3, "{errors}");
    assert_eq!(errors.matches("raise RMA_HEAP_LIMIT").count(), 3, "{errors}");
}
