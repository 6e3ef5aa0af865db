//! Runs `rank.rs` under each launcher, in namespaces that have only loopback and end with the job.

use std::process::{Command, Output, Stdio};

use crate::watchdog::watchdog;

const WITH_SLURM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/with-slurm");
const HYDRA: &str = "/usr/bin/mpiexec.hydra";
/// Open MPI 4 passes over loopback, unless told, when it has more than one address.
const MPIRUN: &str =
    "/usr/bin/mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo";

fn run(wrapper: &[&str], script: &str) -> Output {
    let _watchdog = watchdog();
    Command::new("timeout")
        .args(["--kill-after=5", "80"])
        .args(wrapper)
        .args(["sh", "-ec", &format!("ip link set lo up; {script}")])
        .env_clear()
        .env("PATH", "/usr/bin:/bin:/usr/sbin:/sbin")
        .env("HOME", env!("CARGO_TARGET_TMPDIR"))
        .env("RANK", env!("CARGO_BIN_EXE_pmi-test-rank"))
        .stdin(Stdio::null())
        .output()
        .unwrap()
}

/// Open MPI names its files after its process id, which repeats from one namespace to the next.
fn with_own_files(script: &str) -> String {
    format!("export TMPDIR=$(mktemp -d); trap 'rm -rf $TMPDIR' EXIT; {script}")
}

fn isolated(script: &str) -> Output {
    run(&["unshare", "--net", "--pid", "--mount-proc", "--kill-child"], &with_own_files(script))
}

fn with_slurm(script: &str) -> Output {
    run(&[WITH_SLURM], &with_own_files(script))
}

#[track_caller]
fn assert_prints(output: Output, expected: impl IntoIterator<Item = String>) {
    assert!(output.status.success(), "{output:?}");
    let mut lines: Vec<_> = str::from_utf8(&output.stdout).unwrap().lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, Vec::from_iter(expected), "{output:?}");
}

#[track_caller]
fn assert_fails(output: Output, message: &str, times: usize) {
    assert!(!output.status.success() && output.stdout.is_empty(), "{output:?}");
    assert_eq!(
        String::from_utf8_lossy(&output.stderr).matches(message).count(),
        times,
        "{output:?}"
    );
}

fn ranks(size: u32) -> impl Iterator<Item = String> {
    (0..size).map(move |rank| format!("rank {rank} of {size}"))
}

#[track_caller]
fn assert_serves(place: fn(&str) -> Output, launcher: &str) {
    for size in [1, 2, 4] {
        assert_prints(place(&format!("{launcher} -n {size} \"$RANK\"")), ranks(size));
    }
    assert_prints(place(&format!("{launcher} -n 2 \"$RANK\" parent")), ranks(2));
}

#[test]
fn hydra_serves_over_a_descriptor() {
    assert_serves(isolated, HYDRA);
}

#[test]
fn hydra_serves_over_a_port() {
    assert_serves(isolated, &format!("{HYDRA} -pmi-port"));
}

#[test]
fn mpirun_serves_pmix() {
    assert_serves(isolated, MPIRUN);
}

#[test]
fn srun_serves_pmi1() {
    assert_serves(with_slurm, "srun --overcommit --mpi=pmi2");
}

#[test]
fn srun_serves_pmix() {
    assert_serves(with_slurm, "srun --overcommit --mpi=pmix");
}

#[test]
fn barriers_and_values_cross_nodes() {
    for interface in ["pmi2", "pmix"] {
        let script = format!("srun -N 2 -n 4 --kill-on-bad-exit --mpi={interface} \"$RANK\"");
        assert_prints(run(&["env", "WITH_SLURM_NODES=2", WITH_SLURM], &script), ranks(4));
    }
}

#[test]
fn srun_without_pmi_is_refused_on_every_task() {
    assert_fails(with_slurm("srun -n 4 --overcommit --mpi=none \"$RANK\""), "`rma run -n 4`", 4);
}

#[test]
fn a_lone_task_and_an_allocation_are_alone() {
    let output = with_slurm("srun -n 1 --mpi=none \"$RANK\"; salloc -n 4 \"$RANK\"");
    assert_prints(output, ["alone".into(), "alone".into()]);
}

#[test]
fn the_innermost_launcher_serves() {
    for launchers in [
        format!("salloc -n 2 {HYDRA}"),
        format!("srun -n 1 --mpi=pmix {HYDRA} -launcher fork"),
        format!("srun -n 1 --mpi=pmi2 {HYDRA} -launcher fork -pmi-port"),
        format!("salloc -n 2 {MPIRUN}"),
        // `mpirun` starts its daemon as a second step, which needs the CPU of the first.
        format!("srun -n 1 --mpi=pmi2 env SLURM_OVERLAP=1 {MPIRUN}"),
        "srun -n 1 --mpi=pmi2 srun --overlap --overcommit --mpi=pmix".into(),
    ] {
        assert_prints(with_slurm(&format!("{launchers} -n 2 \"$RANK\"")), ranks(2));
    }
}

#[test]
fn pmix_without_its_server_is_not_a_job_of_one() {
    // The variables of a job that has ended.
    let script = format!("env $({MPIRUN} -n 1 env | grep '^PMIX_[NRS]') \"$RANK\"");
    assert_fails(isolated(&script), "PMIx found no job to join", 1);
}

#[test]
fn a_size_that_the_launcher_contradicts_is_refused() {
    let script = format!("{MPIRUN} -n 1 env OMPI_COMM_WORLD_SIZE=3 \"$RANK\"");
    assert_fails(isolated(&script), "OMPI_COMM_WORLD_SIZE=3", 1);
}

#[test]
fn with_slurm_passes_on_the_status() {
    assert_eq!(with_slurm("exit 7").status.code(), Some(7));
}
