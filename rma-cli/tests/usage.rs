//! The command line, and jobs that cannot start.

mod common;

use common::{ranks, rma, run, shell};

#[test]
fn ranks_know_their_number_and_the_size() {
    let outcome = run(&mut ranks("-n 3", "echo $RMA_RANK/$RMA_SIZE"));
    assert_eq!((outcome.status, outcome.sorted_lines()), (Some(0), vec!["0/3", "1/3", "2/3"]));
}

#[test]
fn everything_after_the_program_belongs_to_it() {
    let outcome = run(&mut rma("run -n 1 printf %s, -n 2 --keep-going -- --help"));
    assert_eq!(outcome.all(), (0, "-n,2,--keep-going,--,--help,", ""));
    assert_eq!(run(&mut rma("run -n 1 echo -n 2")).all(), (0, "2", ""));
}

#[test]
fn the_command_line_is_read_as_people_type_paste_and_save_it() {
    for words in [
        &["run", "-n", " 2"][..],
        &["run", "-n", "\u{feff}2\r\n"],
        &["run", "-n", "\"2\""],
        &["run", "-n 2"],
        &["run", "-n=2"],
        &["run", "-np", "2"],
        &["run", "-np2"],
        &["run", "--np=2"],
        &["run", "-ranks", "2"],
        &["run", "\u{2013}n", "2", "\u{2014}keep-going", "\u{2014}"],
        &["run\r", "-n\u{a0}2", "--transport", "'shm'\r", "--keep-going\r", "--"],
    ] {
        let outcome = run(rma("").args(words).args(["printf", "%s\n", "-np", " 2\r"]));
        assert_eq!(outcome.all(), (0, &*"-np\n 2\r\n".repeat(2), ""), "{words:?}");
    }
}

#[test]
fn the_version_is_printed() {
    assert_eq!(run(&mut rma("--version")).stdout, format!("rma {}\n", env!("CARGO_PKG_VERSION")));
}

#[test]
fn the_transport_comes_from_the_option_or_else_the_environment() {
    let cases = [
        ("", "", "auto"),
        ("--transport tcp", "", "tcp"),
        ("", " SHM ", "shm"),
        ("--transport Fabric", "bad", "fabric"),
    ];
    for (option, variable, expected) in cases {
        let mut command = ranks(&format!("-n 1 {option}"), "printf %s $RMA_TRANSPORT");
        assert_eq!(run(command.env("RMA_TRANSPORT", variable)).all(), (0, expected, ""));
    }
    let message =
        "rma: unknown transport \"udp\" in RMA_TRANSPORT; choose auto, shm, tcp, fabric\n";
    assert_eq!(run(rma("run -n 1 true").env("RMA_TRANSPORT", "udp")).all(), (2, "", message));
}

#[test]
fn a_job_that_cannot_start_says_why() {
    for (args, status, hint) in [
        ("run -n 0 true", 2, "from 1 to 4096"),
        ("run -n 1000000 true", 2, "from 1 to 4096"),
        ("run -n -1 true", 2, "invalid value '-1'"),
        ("run -n two true", 2, "a whole number from 1 to 4096"),
        ("run -n 1\u{200b}0 true", 2, r"'1\u{200b}0'"),
        ("run -n 2 --keep\u{ad}going true", 2, r"--keep\u{ad}going"),
        ("run -n 2 true\u{200b}", 127, r"true\u{200b}"),
        ("-np 2 true", 2, "rma run -n 2 PROGRAM"),
        ("run -n 2", 2, "PROGRAM"),
        ("run -n 2 --keep-goin true", 2, "--keep-going"),
        ("run -n 2 ./no-such-program", 127, "\"./no-such-program\": it or its interpreter"),
        ("run -n 2 ./Cargo.toml", 126, "chmod +x"),
    ] {
        let outcome = run(&mut rma(args));
        assert!(outcome.status == Some(status) && outcome.stderr.contains(hint), "{outcome:?}");
    }
}

#[test]
fn running_out_of_descriptors_is_explained() {
    for limit in 12..40 {
        let outcome = run(&mut shell(&format!("ulimit -n {limit}; exec $0 run -n 20 sleep 1000")));
        assert!(outcome.status == Some(1) && outcome.stderr.contains("ulimit -n"), "{outcome:?}");
    }
}

#[test]
fn a_low_soft_limit_on_descriptors_is_raised() {
    assert_eq!(run(&mut shell("ulimit -Sn 32; exec $0 run -n 40 true")).all(), (0, "", ""));
}

#[test]
fn a_rank_inherits_one_descriptor_besides_its_streams() {
    let direct = run(&mut shell("ls /proc/self/fd")).stdout.lines().count();
    let outcome = run(&mut ranks("-n 3", "ls /proc/self/fd"));
    assert_eq!(outcome.stdout.lines().count(), 3 * (direct + 1), "{outcome:?}");
}
