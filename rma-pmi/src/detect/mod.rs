//! Picks the launcher, as a pure function of the environment.
//!
//! Launchers nest, and the variables of the outer ones stay. `mpiexec` and `mpirun` start their
//! daemons with `srun`, so whatever is not Slurm's counts as further in. Slurm labels its offers
//! with their step, which tells an inner `srun` from an outer one.

#[cfg(test)]
mod tests;

use std::str::FromStr;

use crate::PmiError;

/// Starts the name of every PMIx job that Slurm serves.
pub const SLURM_NAMESPACE: &str = "slurm.pmix.";

const STEP_SIZE: &str = "SLURM_STEP_NUM_TASKS";
const MPIRUN_SIZE: &str = "OMPI_COMM_WORLD_SIZE";
const HYDRA_LOCAL_SIZE: &str = "MPI_LOCALNRANKS";

/// Variables that count the processes started, with the likely innermost launcher first.
const SIZES: [&str; 6] = [
    MPIRUN_SIZE,
    "PMI_SIZE",
    "MV2_COMM_WORLD_SIZE",
    "FLUX_JOB_SIZE",
    "JSM_NAMESPACE_SIZE",
    STEP_SIZE,
];

/// Launchers that give a rank but no size, so that rank 0 cannot tell whether it is alone.
const RANKS: [(&str, &str); 2] = [("PALS_RANKID", "HPE's PALS"), ("ALPS_APP_PE", "Cray's ALPS")];

/// A PMIx server gives its address once for each generation of client that it supports.
pub const PMIX_SERVERS: [&str; 6] = [
    "PMIX_SERVER_URI41",
    "PMIX_SERVER_URI4",
    "PMIX_SERVER_URI3",
    "PMIX_SERVER_URI21",
    "PMIX_SERVER_URI2",
    "PMIX_SERVER_URI",
];

/// Slurm numbers its batch, extern and interactive pseudo-steps from here up.
const FIRST_PSEUDO_STEP: u32 = 0xffff_fff0;

/// A way to reach the launcher.
#[derive(Debug, PartialEq)]
pub enum Offer {
    Fd { fd: i32, rank: u32, size: u32 },
    Port { address: String, id: u32 },
    Pmix(Identity),
}

/// Who PMIx must say that we are.
#[derive(Debug, PartialEq)]
pub struct Identity {
    pub namespace: String,
    pub rank: u32,
    /// The size, and the variable in which the same launcher gave it.
    pub size: Option<(&'static str, u32)>,
}

/// Whose an offer is, from the outermost to the innermost.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
enum Owner {
    /// There is no offer, or it was made to a surrounding step.
    Nobody,
    Step,
    /// A launcher that we know nothing more about.
    Other,
    /// MPICH's `mpiexec` for PMI-1, and Open MPI's `mpirun` for PMIx.
    Mpi,
}

pub fn offer(lookup: &dyn Fn(&str) -> Option<String>) -> Result<Option<Offer>, PmiError> {
    let env = Env(lookup);
    match (env.pmi1_owner(), env.pmix_owner()) {
        (Owner::Nobody, Owner::Nobody) => env.check_alone().map(|()| None),
        (Owner::Mpi, Owner::Mpi) => env.wider_of_both().map(Some),
        // A tie goes to PMI-1, which needs no library.
        (pmi1, pmix) if pmi1 >= pmix => env.pmi1().map(Some),
        (_, owner) => env.pmix(owner).map(Some),
    }
}

struct Env<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Env<'_> {
    fn text(&self, variable: &str) -> Option<String> {
        self.0(variable).filter(|value| !value.is_empty())
    }

    fn has(&self, variable: &str) -> bool {
        self.text(variable).is_some()
    }

    fn number<T: FromStr>(&self, variable: &'static str) -> Result<Option<T>, PmiError> {
        self.text(variable).map(|value| value.parse().map_err(|_| self.bad(variable))).transpose()
    }

    fn needed<T: FromStr>(
        &self,
        present: &'static str,
        missing: &'static str,
    ) -> Result<T, PmiError> {
        self.number(missing)?.ok_or(PmiError::MissingVariable { present, missing })
    }

    fn bad(&self, variable: &'static str) -> PmiError {
        PmiError::BadVariable { variable, value: self.text(variable).unwrap_or_default() }
    }

    /// The parts of a heterogeneous job share one PMI job, but have their own numbers and sizes.
    fn is_heterogeneous(&self) -> bool {
        self.has("SLURM_HET_SIZE")
    }

    /// The owner of an offer that Slurm labelled `JOB.STEP`.
    fn step_owner(&self, label: &str) -> Owner {
        let numbers =
            |job: &str, step: &str| Some((job.parse::<u32>().ok()?, step.parse::<u32>().ok()?));
        let theirs = label.split_once('.').and_then(|(job, step)| numbers(job, step));
        let ours = self.text("SLURM_JOB_ID").zip(self.text("SLURM_STEP_ID"));
        match (theirs, ours.and_then(|(job, step)| numbers(&job, &step))) {
            (Some(theirs), Some(ours)) if theirs != ours && !self.is_heterogeneous() => {
                Owner::Nobody
            }
            _ => Owner::Step,
        }
    }

    fn pmi1_owner(&self) -> Owner {
        if !self.has("PMI_FD") && !self.has("PMI_PORT") {
            return Owner::Nobody;
        }
        if self.has(HYDRA_LOCAL_SIZE) {
            return Owner::Mpi;
        }
        // Another launcher inside a step replaces the descriptor but leaves Slurm's label.
        let replaced = self.has("PMI_PORT") || self.has("FLUX_JOB_SIZE");
        match self.text("PMI_JOBID") {
            Some(label) if !replaced => self.step_owner(&label),
            _ => Owner::Other,
        }
    }

    fn pmix_owner(&self) -> Owner {
        let Some(namespace) = self.text("PMIX_NAMESPACE") else { return Owner::Nobody };
        match namespace.strip_prefix(SLURM_NAMESPACE) {
            Some(label) => self.step_owner(label),
            None if self.has(MPIRUN_SIZE) => Owner::Mpi,
            None => Owner::Other,
        }
    }

    /// Nothing shows which of `mpiexec` and `mpirun` is inside, but a job of one is only a wrapper.
    fn wider_of_both(&self) -> Result<Offer, PmiError> {
        match (self.needed("PMIX_NAMESPACE", MPIRUN_SIZE)?, self.pmi1()?) {
            (1, offer) => Ok(offer),
            (_, Offer::Fd { size: 1, .. }) => self.pmix(Owner::Mpi),
            (size, _) => Err(PmiError::TwoLaunchers { size }),
        }
    }

    fn pmi1(&self) -> Result<Offer, PmiError> {
        // A port is never a default, so a descriptor beside it is an outer launcher's.
        if let Some(address) = self.text("PMI_PORT") {
            return Ok(Offer::Port { address, id: self.needed("PMI_PORT", "PMI_ID")? });
        }
        let fd = self.number("PMI_FD")?.filter(|&fd| fd >= 0).ok_or_else(|| self.bad("PMI_FD"))?;
        let (rank, size) = (self.needed("PMI_FD", "PMI_RANK")?, self.needed("PMI_FD", "PMI_SIZE")?);
        if rank >= size {
            return Err(self.bad("PMI_RANK"));
        }
        // A larger size is an inner launcher's; a size of one would split the step into many jobs.
        if let (Owner::Step, 1, Some((variable, expected @ 2..))) =
            (self.pmi1_owner(), size, self.step_size()?)
        {
            return Err(PmiError::SizeMismatch { size, variable, expected });
        }
        Ok(Offer::Fd { fd, rank, size })
    }

    fn pmix(&self, owner: Owner) -> Result<Offer, PmiError> {
        let size = match owner {
            Owner::Mpi => self.number(MPIRUN_SIZE)?.map(|size| (MPIRUN_SIZE, size)),
            Owner::Step => self.step_size()?,
            Owner::Other | Owner::Nobody => None,
        };
        // Without an address, the library would make a job of this process alone.
        if !PMIX_SERVERS.iter().any(|variable| self.has(variable)) {
            self.check_alone()?;
            return Err(PmiError::NoServer { cause: "no PMIX_SERVER_URI variable is set".into() });
        }
        let namespace = self.text("PMIX_NAMESPACE").unwrap_or_default();
        Ok(Offer::Pmix(Identity {
            namespace,
            rank: self.needed("PMIX_NAMESPACE", "PMIX_RANK")?,
            size,
        }))
    }

    fn step_size(&self) -> Result<Option<(&'static str, u32)>, PmiError> {
        let size = self.number(STEP_SIZE)?.filter(|_| !self.is_heterogeneous());
        Ok(size.map(|size| (STEP_SIZE, size)))
    }

    /// Fails if this process may have siblings.
    fn check_alone(&self) -> Result<(), PmiError> {
        let step = self.number::<u32>("SLURM_STEP_ID").ok().flatten();
        let in_shell = step.is_some_and(|step| step >= FIRST_PSEUDO_STEP);
        for variable in SIZES.into_iter().filter(|&variable| !(in_shell && variable == STEP_SIZE)) {
            if let Some(size @ 2..) = self.number(variable)? {
                return Err(PmiError::NoInterface { variable, size });
            }
        }
        match RANKS.into_iter().find(|(variable, _)| self.has(variable)) {
            Some((variable, launcher)) if !self.has("PMI_SIZE") => {
                Err(PmiError::NoInterfaceOrSize { variable, launcher })
            }
            _ => Ok(()),
        }
    }
}
