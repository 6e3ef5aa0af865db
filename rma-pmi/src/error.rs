//! The crate's one error type.

use crate::client::{MAX_KEY, MAX_VALUE};

/// Why a process could not join its job, or could not be served by its launcher.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "the messages describe the variants")]
pub enum PmiError {
    #[error(
        "{variable}={size} says that a launcher started {size} processes, but it offers neither \
         PMI-1 nor PMIx, so they cannot find each other; use {}",
        launchers(size)
    )]
    NoInterface { variable: &'static str, size: u32 },

    #[error(
        "{variable} says that {launcher} started this process, perhaps with others, but it offers \
         neither PMI-1 nor PMIx; use {}; or unset {variable} to run alone", launchers(&"N")
    )]
    NoInterfaceOrSize { variable: &'static str, launcher: &'static str },

    #[error(
        "both MPICH's mpiexec (MPI_LOCALNRANKS) and Open MPI's mpirun (OMPI_COMM_WORLD_SIZE={size}) \
         started several processes, one inside the other; use only one of {}",
        launchers(size)
    )]
    TwoLaunchers { size: u32 },

    #[error("{variable}={value:?} is not what a launcher sets; unset it, or use a launcher")]
    BadVariable { variable: &'static str, value: String },

    #[error(
        "{present} is set but {missing} is not; pass all of the launcher's variables on to the \
         program, or unset {present} to run alone"
    )]
    MissingVariable { present: &'static str, missing: &'static str },

    #[error(
        "this process inherited PMI_FD but not the launcher's socket (descriptor {fd}); unset the \
         launcher's variables in the children of a rank, or have the wrapper keep the descriptor open"
    )]
    NotInherited { fd: i32 },

    #[error(
        "cannot reach the launcher at PMI_PORT={address}: {cause}; \
         check that the name resolves, or run mpiexec without -pmi-port"
    )]
    Unreachable { address: String, cause: String },

    #[error(
        "the launcher offers PMIx, but {file} cannot be loaded: {cause}; install libpmix2 (Debian, \
         Ubuntu) or pmix (RHEL), set RMA_LIBPMIX to the launcher's own copy, or use `srun --mpi=pmi2`"
    )]
    NoLibrary { file: String, cause: String },

    #[error(
        "PMIX_NAMESPACE is set, but PMIx found no job to join ({cause}); set RMA_LIBPMIX to the \
         launcher's own libpmix.so.2, or unset the PMIX_ variables if they are left from another job"
    )]
    NoServer { cause: String },

    #[error(
        "the launcher reports {size} ranks, but {variable}={expected}; \
         unset the variables left from another job, or use {}",
        launchers(expected)
    )]
    SizeMismatch { size: u32, variable: &'static str, expected: u32 },

    #[error("this process has already joined its job; join once and share the result")]
    JoinedTwice,

    #[error(
        "another process has already joined the job as this rank, probably this one's parent; \
         unset the launcher's variables in the children of a rank, or start them with `rma run`"
    )]
    Taken,

    #[error(
        "the connection to the launcher is lost; see its output for the reason, \
         and note that only one process can join as each rank"
    )]
    LauncherLost,

    #[error(
        "cannot {action}: the launcher was silent for {seconds} s; see its output and its logs"
    )]
    Silent { action: &'static str, seconds: u64 },

    #[error("cannot {action}: the launcher answered {reply:?}; try a launcher that offers PMIx")]
    Malformed { action: &'static str, reply: String },

    #[error("cannot {action}: the launcher refused ({reason}); see its output for the reason")]
    Refused { action: &'static str, reason: String },

    #[error("the launcher's limits leave no room for the key {key:?}; try one that offers PMIx")]
    NoRoom { key: String },

    #[error("cannot {action}: {cause}")]
    System { action: &'static str, cause: String },

    #[error("cannot use the key {key:?}: choose 1 to {MAX_KEY} characters from a-z and -")]
    BadKey { key: String },

    #[error("this rank has already put the key {key:?}; put each key once")]
    PutTwice { key: String },

    #[error("cannot pass a value of {len} bytes through the launcher: the limit is {MAX_VALUE}")]
    TooLong { len: usize },

    #[error("there is no rank {rank} in a job of {size}; ranks count from 0")]
    NoSuchRank { rank: u32, size: u32 },

    #[error(
        "cannot get the key {key:?} of rank {rank} ({reason}); \
         check that the rank is alive, and that it put the key before a barrier"
    )]
    MissingKey { rank: u32, key: String, reason: String },
}

fn launchers(size: &dyn std::fmt::Display) -> String {
    format!("`srun --mpi=pmix`, `srun --mpi=pmi2`, `mpiexec`, or on one host `rma run -n {size}`")
}
