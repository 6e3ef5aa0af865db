use std::process::Command;

use super::{Over, errors_of, report, text_of};
use crate::programs::{assert_verifies, built, launched, reports, watched};
use crate::run;

/// Checks the report of a factorisation, and gives its residual.
#[track_caller]
fn factorise(ranks: usize, over: Over, n: usize, tile: usize) -> f64 {
    let args = ["--n", &n.to_string(), "--tile", &tile.to_string()];
    let report = report("cholesky", ranks, over, &args);
    let number = |key: &str| report[key].as_f64().unwrap();
    assert!(report["n"] == n && report["tile"] == tile, "{report}");
    assert!(number("residual") < 1e-12 && report["verified"] == true, "{report}");
    let flops = number("gflops") * 1e9 * number("seconds").max(1e-9);
    assert!((flops * 3.0 / (n as f64).powi(3) - 1.0).abs() < 1e-9, "{report}");
    number("residual")
}

/// Four ranks, of which rank 1 first runs `mishap` in a shell. The launcher ends none of them.
fn with_a_mishap(transport: &str, mishap: &str) -> Command {
    let mut command = watched(built("rma"));
    command.args(["run", "-n", "4", "--keep-going", "--transport", transport, "--", "sh", "-c"]);
    command.arg(format!(r#"[ "$RMA_RANK" != 1 ] || {mishap}; exec "$0" "$@""#));
    command.env("RMA_PROVIDER", "tcp").env("FI_OFI_RXM_MSG_RX_SIZE", "128");
    command.arg(built("examples/cholesky"));
    command
}

#[track_caller]
fn assert_the_others_report(errors: &str) {
    for rank in [0, 2, 3] {
        assert!(errors.contains(&format!("cholesky: rank {rank}: rank ")), "{errors}");
    }
    assert!(!errors.contains("panicked"), "{errors}");
}

#[test]
fn the_residual_is_the_same_on_any_number_of_ranks_and_either_transport() {
    // On shared memory whole tiles are too large to travel eagerly, and those of the last row are not.
    let serial = factorise(1, Over::Shm, 301, 47);
    assert!(serial > 0.0, "rounding has left no trace");
    for over in [Over::Shm, Over::Tcp] {
        for ranks in [1, 2, 3, 4, 7] {
            let residual = factorise(ranks, over, 301, 47);
            assert!((residual / serial - 1.0).abs() < 1e-9, "{ranks}: {residual:e}, {serial:e}");
        }
    }
}

#[test]
fn a_matrix_may_have_one_element_or_fewer_tiles_than_there_are_ranks() {
    for (n, tile) in [(1, 1), (1, 64), (5, usize::MAX), (16, 16), (17, 16), (2, 1)] {
        for ranks in [1, 4, 7] {
            factorise(ranks, Over::Shm, n, tile);
        }
    }
    factorise(2, Over::Tcp, 1, 1);
    factorise(4, Over::Tcp, 17, 16);
}

#[test]
fn tiles_may_be_wider_than_one_pass_of_the_kernels() {
    factorise(2, Over::Shm, 530, 259);
}

#[test]
fn tiles_of_one_element_make_far_more_tasks_than_may_live_and_do_not_deadlock() {
    for (ranks, over) in [(1, Over::Shm), (6, Over::Shm), (7, Over::Shm), (4, Over::Tcp)] {
        factorise(ranks, over, 50, 1);
    }
}

#[test]
fn a_rank_may_read_more_remote_tiles_than_its_heap_can_hold() {
    // Each of seven ranks in a row reads nearly all of the factor, which has 3.6 MiB.
    let mut command = launched("cholesky", 7, "shm");
    command.args(["--n", "960", "--tile", "24", "--json"]);
    command.env("RMA_HEAP_LIMIT", "2m").env("RAYON_NUM_THREADS", "1");
    assert_verifies(&reports(command.output().unwrap())[0], 7, "shm");
}

#[test]
fn with_no_launcher_it_starts_two_ranks_and_reports_in_words() {
    let text = text_of(run("cholesky", &["--n", "200"]));
    assert!(text.contains("2 over shm") && text.contains("verified  yes"), "{text}");
}

#[test]
fn a_bad_number_is_refused_with_the_cause() {
    for flag in ["--n", "--tile"] {
        for number in ["0", "-1", "many", "1.5", "", "18446744073709551616"] {
            let errors = errors_of(run("cholesky", &[flag, number]));
            assert!(errors.contains(flag) && errors.contains("whole number from 1"), "{errors}");
        }
    }
}

#[test]
fn a_matrix_that_is_too_large_is_refused_with_the_cause() {
    for (n, tile, cause) in [
        ("18446744073709551615", "1", "address space"),
        ("2000000000", "2000000000", "address space"),
        ("1500000000", "1500000000", "raise RMA_HEAP_LIMIT"),
        ("1500000000", "1", "raise RMA_HEAP_LIMIT"),
        ("10000", "100", "raise RMA_HEAP_LIMIT"),
        // Its elements would fit, but not what it takes to keep track of them.
        ("1000", "1", "raise RMA_HEAP_LIMIT"),
    ] {
        let mut command = launched("cholesky", 3, "shm");
        command.args(["--n", n, "--tile", tile]).env("RMA_HEAP_LIMIT", "64m");
        let errors = errors_of(command.output().unwrap());
        assert!(errors.contains(&format!("order {n} ")) && errors.contains(cause), "{errors}");
    }
}

#[test]
fn a_rank_that_fails_before_or_among_its_tasks_ends_the_others_with_an_error() {
    for transport in ["shm", "fabric"] {
        for (setting, value) in [("RMA_HEAP_LIMIT", "64k"), ("RMA_QUEUE_LIMIT", "2")] {
            // A tile that travels eagerly takes no place in the queue.
            let mishap = format!("export RMA_EAGER_LIMIT=4k {setting}={value}");
            let mut command = with_a_mishap(transport, &mishap);
            let errors = errors_of(command.args(["--n", "960", "--tile", "24"]).output().unwrap());
            assert!(errors.contains(&format!("raise {setting}")), "{errors}");
            assert_the_others_report(&errors);
        }
    }
}

#[test]
fn a_rank_that_dies_among_its_tasks_ends_the_others_with_an_error() {
    for transport in ["shm", "fabric"] {
        // The kernel kills it after a second of computing, with most of 20 million tasks to go.
        let mut command = with_a_mishap(transport, "ulimit -t 1");
        let output = command.args(["--n", "1000", "--tile", "2"]).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.code() == Some(128 + libc::SIGKILL), "{output:?}");
        assert!(errors.contains("rank 1 is lost") && output.stdout.is_empty(), "{output:?}");
        assert_the_others_report(&errors);
    }
}
