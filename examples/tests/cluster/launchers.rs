//! `overlap` under the real launchers, in namespaces that have only loopback.

use std::process::Output;

use crate::programs::{assert_verifies, built, reports, watched};
use crate::support::cases;

pub const ISOLATED: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/isolated");
const TWO_HOSTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/two-hosts");
const WITH_SLURM: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../scripts/with-slurm");
/// Open MPI 4 passes over loopback, unless told, when it has more than one address.
const MPIRUN: &str =
    "mpirun.openmpi --allow-run-as-root --oversubscribe --mca oob_tcp_if_include lo";

fn run(place: &str, script: &str) -> Output {
    let mut command = watched(place);
    command
        .args(["sh", "-ec", script])
        .env("RMA", built("rma"))
        .env("BLOB_STORE", built("examples/blob-store"));
    command.env("OVERLAP", built("examples/overlap")).output().unwrap()
}

/// One script runs all four jobs, since Slurm takes seconds to start.
fn overlap_verifies(place: &str, launcher: &str) {
    let script = format!(
        r#"{launcher} -n 2 "$OVERLAP" --small --json
        {launcher} -n 2 env RMA_TRANSPORT=fabric "$OVERLAP" --small --json
        {launcher} -n 2 env RMA_TRANSPORT=tcp "$OVERLAP" --small --json
        {launcher} -n 4 sh -c 'RMA_HOST_ID=$((${{PMI_RANK:-$PMIX_RANK}} / 2)) exec "$OVERLAP" --small --json'"#
    );
    let [one_host, fabric, tcp, two_hosts] = reports(run(place, &script)).try_into().unwrap();
    assert_verifies(&one_host, 2, "shm");
    assert_verifies(&fabric, 2, "fabric:tcp");
    assert_verifies(&tcp, 2, "tcp");
    assert_verifies(&two_hosts, 4, "shm+tcp");
}

cases! { overlap_verifies:
    overlap_verifies_under_hydra(ISOLATED, "mpiexec.hydra");
    overlap_verifies_under_mpirun(ISOLATED, MPIRUN);
    overlap_verifies_under_srun_with_pmi2(WITH_SLURM, "srun --overcommit --mpi=pmi2");
    overlap_verifies_under_srun_with_pmix(WITH_SLURM, "srun --overcommit --mpi=pmix");
}

/// `launcher` starts four ranks of its arguments, two on each host.
fn overlap_verifies_across_hosts(launcher: &str) {
    let job = |encryption| {
        format!(
            r#"{launcher} env RMA_LIBFABRIC=/no/such/file RMA_ENCRYPTION={encryption} "$OVERLAP" --small --json"#
        )
    };
    let [plain, encrypted] =
        reports(run(TWO_HOSTS, &["off", "on"].map(job).join("\n"))).try_into().unwrap();
    assert_verifies(&plain, 4, "shm+tcp");
    assert_verifies(&encrypted, 4, "shm+tcp:tls");
}

cases! { overlap_verifies_across_hosts:
    overlap_verifies_across_hosts_under_rma_run(r#""$RMA" run -n 4 -- sh -c 'exec ip netns exec host$((RMA_RANK / 2)) "$@"' sh"#);
    overlap_verifies_across_hosts_under_hydra("mpiexec.hydra -launcher rsh -launcher-exec /run/rsh -iface wire -hosts host0,host1 -ppn 2 -n 4");
    overlap_verifies_across_hosts_under_mpirun("mpirun.openmpi --allow-run-as-root --bind-to none --mca plm_rsh_agent /run/rsh --host host0:2,host1:2 -n 4");
}

#[test]
fn blob_store_serves_another_host_with_no_libfabric() {
    let script = r#"export RMA_LIBFABRIC=/no/such/file
        head -c 30M /dev/urandom >/run/sent && mkfifo /run/address
        "$BLOB_STORE" serve --listen 0.0.0.0:7000 >/run/address &
        read -r BLOB_STORE_ADDRESS </run/address && export BLOB_STORE_ADDRESS
        /run/rsh host1 "$BLOB_STORE put key /run/sent && $BLOB_STORE get key /run/got"
        cmp /run/sent /run/got"#;
    let output = run(TWO_HOSTS, script);
    assert!(output.status.success(), "{output:?}");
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

#[test]
fn the_doctor_checks_a_job_across_hosts_and_names_the_host_behind_a_firewall() {
    let doctor = r#"mpiexec.hydra -launcher rsh -launcher-exec /run/rsh -iface wire -hosts host0,host1 -ppn 2 -n 4 \
        env RMA_LIBFABRIC= RMA_PEER_TIMEOUT=2s "$RMA" doctor --json"#;
    let block = "nft 'add table inet t; add chain inet t in { type filter hook input priority 0; }; \
                 add rule inet t in tcp sport 7100-7101 drop; add rule inet t in tcp dport 7100-7101 drop'";
    let output = run(
        TWO_HOSTS,
        &format!("export RMA_PORTS=7100-7101; {doctor}; ip netns exec host1 {block}; {doctor}"),
    );
    let reports =
        serde_json::Deserializer::from_slice(&output.stdout).into_iter::<serde_json::Value>();
    let reports: Vec<_> = reports.map_while(Result::ok).collect();
    assert_eq!(reports.len(), 2, "{output:?}");
    assert!(
        reports[0]["healthy"] == true && reports[0]["job"]["hosts"][1]["name"] == "host1",
        "{}",
        reports[0]
    );
    assert!(reports[1]["problems"].to_string().contains("host host1 is broken"), "{}", reports[1]);
}
