use super::*;
use crate::watchdog::watchdog;

const STEP: &str = "SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4";
const PMI2: &str = "PMI_FD=10 PMI_JOBID=7.0 PMI_RANK=1 PMI_SIZE=4";
const PMIX: &str = "PMIX_NAMESPACE=slurm.pmix.7.0 PMIX_RANK=1 PMIX_SERVER_URI4=x";
const INNER_STEP: &str = "SLURM_STEP_ID=1 SLURM_STEP_NUM_TASKS=3";
const HYDRA: &str = "MPI_LOCALNRANKS=2 PMI_FD=6 PMI_RANK=0 PMI_SIZE=2";
const MPIRUN: &str = "OMPI_COMM_WORLD_SIZE=5 PMIX_NAMESPACE=ompi PMIX_RANK=2 PMIX_SERVER_URI21=x";

/// Later layers override earlier ones, as inner launchers do.
fn under(layers: &[&str]) -> Result<Option<Offer>, PmiError> {
    let _watchdog = watchdog();
    offer(&|name| {
        let mut words = layers.iter().flat_map(|layer| layer.split(' ')).rev();
        words.find_map(|word| word.strip_prefix(name)?.strip_prefix('=')).map(String::from)
    })
}

fn fd(fd: i32, rank: u32, size: u32) -> Result<Option<Offer>, PmiError> {
    Ok(Some(Offer::Fd { fd, rank, size }))
}

fn pmix(
    namespace: &str,
    rank: u32,
    size: Option<(&'static str, u32)>,
) -> Result<Option<Offer>, PmiError> {
    Ok(Some(Offer::Pmix(Identity { namespace: namespace.into(), rank, size })))
}

#[test]
fn shells_and_lone_tasks_have_no_launcher() {
    for variables in [
        "",
        "PMI_FD= PMIX_NAMESPACE=",
        "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_PROCID=0",
        "SLURM_JOB_ID=7 SLURM_STEP_ID=4294967290 SLURM_STEP_NUM_TASKS=8",
        "SLURM_JOB_ID=7 SLURM_NTASKS=8 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=1",
        "PMI_SIZE=1 PALS_RANKID=0",
        "OMPI_COMM_WORLD_SIZE=1 PMIX_MCA_gds=hash",
    ] {
        assert_eq!(under(&[variables]), Ok(None), "{variables}");
    }
}

#[test]
fn each_launcher_is_recognized() {
    assert_eq!(under(&[HYDRA]), fd(6, 0, 2));
    assert_eq!(under(&[STEP, PMI2]), fd(10, 1, 4));
    assert_eq!(under(&[STEP, PMIX]), pmix("slurm.pmix.7.0", 1, Some((STEP_SIZE, 4))));
    assert_eq!(under(&[MPIRUN]), pmix("ompi", 2, Some((MPIRUN_SIZE, 5))));
    assert_eq!(under(&["PALS_RANKID=1", PMIX, "PMIX_NAMESPACE=pals"]), pmix("pals", 1, None));
}

#[test]
fn siblings_that_cannot_be_reached_are_an_error_with_the_remedy() {
    for variable in SIZES {
        let text = under(&[&format!("{variable}=12")]).unwrap_err().to_string();
        for part in [variable, "srun --mpi=pmix", "mpiexec", "`rma run -n 12`"] {
            assert!(text.contains(part), "{text}");
        }
    }
    for (variable, _) in RANKS {
        let text = under(&[&format!("{variable}=0")]).unwrap_err().to_string();
        assert!(text.contains(variable) && text.contains("`rma run -n N`"), "{text}");
    }
    let no_address = under(&[MPIRUN, "PMIX_SERVER_URI21="]);
    assert_eq!(no_address, Err(PmiError::NoInterface { variable: MPIRUN_SIZE, size: 5 }));
    let split = under(&[STEP, PMI2, "PMI_RANK=0 PMI_SIZE=1"]);
    assert_eq!(split, Err(PmiError::SizeMismatch { size: 1, variable: STEP_SIZE, expected: 4 }));
}

#[test]
fn other_launchers_are_inside_slurm() {
    for outer in ["", PMI2, PMIX] {
        assert_eq!(under(&[STEP, outer, HYDRA]), under(&[HYDRA]));
        assert_eq!(under(&[STEP, outer, HYDRA, "PMI_SIZE=1"]), fd(6, 0, 1));
        assert_eq!(under(&[STEP, outer, MPIRUN]), under(&[MPIRUN]));
        assert_eq!(
            under(&[STEP, outer, "FLUX_JOB_SIZE=1 PMI_FD=3 PMI_RANK=0 PMI_SIZE=1"]),
            fd(3, 0, 1)
        );
        let port = under(&[STEP, outer, "MPI_LOCALNRANKS=2 PMI_PORT=node:9 PMI_ID=1"]);
        assert_eq!(port, Ok(Some(Offer::Port { address: "node:9".into(), id: 1 })));
    }
}

#[test]
fn the_offer_of_a_surrounding_step_is_ignored() {
    for outer in [PMI2, PMIX] {
        let none = under(&[STEP, outer, "PMI_SIZE=1", INNER_STEP]);
        assert_eq!(none, Err(PmiError::NoInterface { variable: STEP_SIZE, size: 3 }));
    }
    let inner = under(&[STEP, PMI2, INNER_STEP, PMIX, "PMIX_NAMESPACE=slurm.pmix.7.1"]);
    assert_eq!(inner, pmix("slurm.pmix.7.1", 1, Some((STEP_SIZE, 3))));
    assert_eq!(under(&[STEP, PMIX, INNER_STEP, PMI2, "PMI_JOBID=7.1 PMI_SIZE=3"]), fd(10, 1, 3));
}

#[test]
fn a_heterogeneous_job_is_not_held_to_the_numbers_of_one_part() {
    assert_eq!(
        under(&[STEP, PMIX, "SLURM_HET_SIZE=2 SLURM_JOB_ID=8"]),
        pmix("slurm.pmix.7.0", 1, None)
    );
}

#[test]
fn of_mpiexec_and_mpirun_a_job_of_one_is_the_wrapper() {
    assert_eq!(under(&[MPIRUN, "OMPI_COMM_WORLD_SIZE=1", HYDRA]), under(&[HYDRA]));
    assert_eq!(under(&[HYDRA, "PMI_SIZE=1", MPIRUN]), under(&[MPIRUN]));
    assert_eq!(under(&[HYDRA, MPIRUN]), Err(PmiError::TwoLaunchers { size: 5 }));
}

#[test]
fn a_bad_or_missing_variable_is_named() {
    for (base, change) in [
        (HYDRA, "PMI_FD=-1"),
        (HYDRA, "PMI_FD=x"),
        (HYDRA, "PMI_RANK=2"),
        (HYDRA, "PMI_SIZE="),
        ("PMI_PORT=node:9", "PMI_ID="),
        (MPIRUN, "PMIX_RANK="),
        (PMIX, "PMIX_NAMESPACE=x PMIX_SERVER_URI4="),
        (STEP, "SLURM_STEP_NUM_TASKS=many"),
    ] {
        let text = under(&[base, change]).unwrap_err().to_string();
        assert!(text.contains(change.split('=').next().unwrap()), "{text}");
    }
}
