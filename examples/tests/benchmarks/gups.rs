use super::{Over, errors_of, report, text_of};
use crate::programs::launched;
use crate::run;

fn serial_sum(log2_size: u32) -> u64 {
    let words = 1u64 << log2_size;
    let (mut table, mut r) = (Vec::from_iter(0..words), 1u64);
    for _ in 0..4 * words {
        r = (r << 1) ^ ((r >> 63) * 7);
        table[(r % words) as usize] ^= r;
    }
    table.into_iter().fold(0, u64::wrapping_add)
}

#[track_caller]
fn assert_matches_serial(ranks: usize, over: Over, log2_size: u32) {
    let report = report("gups", ranks, over, &["--log2-size", &log2_size.to_string()]);
    assert_eq!(report["errors"], 0, "{report}");
    assert_eq!(report["table_sum"].as_u64(), Some(serial_sum(log2_size)), "{report}");
    assert!(report["gups"].is_f64(), "{report}");
}

#[test]
fn the_table_is_the_serial_one_over_shared_memory() {
    for ranks in [1, 2, 3, 4, 7] {
        assert_matches_serial(ranks, Over::Shm, 16);
    }
}

#[test]
fn the_table_is_the_serial_one_over_tcp() {
    for ranks in [1, 2, 3, 4] {
        assert_matches_serial(ranks, Over::Tcp, 16);
    }
}

#[test]
fn there_may_be_more_ranks_than_words_or_updates() {
    assert_matches_serial(5, Over::Shm, 0);
    assert_matches_serial(3, Over::Tcp, 1);
}

#[test]
fn with_no_launcher_it_starts_two_ranks_and_reports_in_words() {
    let text = text_of(run("gups", &["--log2-size", "10"]));
    assert!(text.contains("2 over shm") && text.contains(&serial_sum(10).to_string()), "{text}");
}

#[test]
fn a_bad_size_is_refused_with_the_cause() {
    for (size, cause) in [
        ("many", "whole number"),
        ("-1", "whole number"),
        ("1.5", "whole number"),
        ("60", "heap"),
        ("61", "address space"),
        ("64", "address space"),
    ] {
        let errors = errors_of(run("gups", &["--log2-size", size]));
        assert!(errors.contains(cause), "{size}: {errors}");
    }
}

#[test]
fn every_rank_says_that_the_table_is_too_large_for_its_heap() {
    let mut command = launched("gups", 3, "shm");
    command.args(["--log2-size", "24"]).env("RMA_HEAP_LIMIT", (16 << 20).to_string());
    let errors = errors_of(command.output().unwrap());
    assert_eq!(errors.matches("a table of 2^24 words is too large").count(), 3, "{errors}");
    assert_eq!(errors.matches("raise RMA_HEAP_LIMIT").count(), 3, "{errors}");
}
