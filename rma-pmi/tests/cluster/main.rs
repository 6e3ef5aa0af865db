//! Tests against real launchers and headers. They need root and these Debian packages: mpich,
//! openmpi-bin, libpmix-dev, slurmctld, slurmd, slurm-client, munge, iproute2, pkg-config and gcc.

mod header;
mod launchers;
#[path = "../support/watchdog.rs"]
mod watchdog;
