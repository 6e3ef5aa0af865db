//! `overlap` under the real launchers, in namespaces that have only loopback.

use std::process::Output;

use crate::programs::{assert_verifies, built, reports, watched};
use crate::support::cases;

pub const ISOLATED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/isolated");
const WITH_SLURM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/with-slurm");
/// Open MPI 4 passes over loopback, unless told, when it has more than one address.
const MPIRUN: &str =
    "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo";

fn run(place: &str, script: &str) -> Output {
    let mut command = watched(place);
    command.args(["sh", "-ec", script]).env("OVERLAP", built("examples/overlap")).output().unwrap()
}

/// One script runs all three jobs, since Slurm takes seconds to start.
fn overlap_verifies(place: &str, launcher: &str) {
    let script = format!(
        r#"{launcher} -n 2 "$OVERLAP" --small --json
        {launcher} -n 2 env RMA_TRANSPORT=fabric "$OVERLAP" --small --json
        {launcher} -n 4 sh -c 'RMA_HOST_ID=$((${{PMI_RANK:-$PMIX_RANK}} / 2)) exec "$OVERLAP" --small --json'"#
    );
    let [one_host, fabric, two_hosts] = reports(run(place, &script)).try_into().unwrap();
    assert_verifies(&one_host, 2, "shm");
    assert_verifies(&fabric, 2, "fabric:tcp");
    assert_verifies(&two_hosts, 4, "shm+fabric:tcp");
}

cases! { overlap_verifies:
    overlap_verifies_under_hydra(ISOLATED, "mpiexec.hydra");
    overlap_verifies_under_mpirun(ISOLATED, MPIRUN);
    overlap_verifies_under_srun_with_pmi2(WITH_SLURM, "srun --overcommit --mpi=pmi2");
    overlap_verifies_under_srun_with_pmix(WITH_SLURM, "srun --overcommit --mpi=pmix");
}

/// Slurm lets the other ranks run on, and ends no barrier that one has left.
#[test]
fn a_bad_setting_on_one_rank_fails_the_others_too() {
    let output = run(
        WITH_SLURM,
        r#"srun --overcommit --mpi=pmi2 -n 2 sh -c 'RMA_QUEUE_LIMIT=$PMI_RANK exec "$OVERLAP" --small'"#,
    );
    let causes = String::from_utf8_lossy(&output.stderr).matches("RMA_QUEUE_LIMIT").count();
    assert_eq!((output.status.code(), causes), (Some(1), 2), "{output:?}");
}

#[test]
fn srun_without_pmi_fails_with_the_remedy() {
    let output = run(WITH_SLURM, r#"srun --overcommit --mpi=none -n 2 "$OVERLAP" --small --json"#);
    let remedies = String::from_utf8_lossy(&output.stderr).matches("`srun --mpi=pmix`").count();
    assert_eq!((output.status.code(), remedies), (Some(1), 2), "{output:?}");
    assert!(output.stdout.is_empty(), "{output:?}");
}
