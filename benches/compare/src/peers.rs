//! The MPIs: how each is installed, set up and started.

use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, path};

use crate::row::{Row, Transport};
use crate::{Result, build, process};

type Variables = &'static [(&'static str, &'static str)];

#[derive(Clone, Copy, PartialEq)]
pub enum Library {
    OpenMpi,
    Mpich,
}

pub struct Setup {
    pub name: &'static str,
    pub library: Library,
    binding: &'static str,
    variables: Variables,
}

pub static SETUPS: [Setup; 6] = [
    Setup {
        name: "openmpi-sm",
        library: Library::OpenMpi,
        binding: "core",
        variables: &[("OMPI_MCA_pml", "ob1"), ("OMPI_MCA_btl", "self,sm"), ("OMPI_MCA_osc", "sm")],
    },
    Setup {
        name: "openmpi-tcp",
        library: Library::OpenMpi,
        binding: "core",
        variables: &[
            ("OMPI_MCA_pml", "ob1"),
            ("OMPI_MCA_btl", "self,tcp"),
            ("OMPI_MCA_btl_tcp_if_include", "lo"),
            ("OMPI_MCA_coll", "^han,sm,xhc,acoll"), // those would use shared memory
        ],
    },
    Setup {
        name: "openmpi-ucx",
        library: Library::OpenMpi,
        binding: "core",
        variables: &[
            ("OMPI_MCA_pml", "ucx"),
            ("OMPI_MCA_osc", "ucx"),
            ("OMPI_MCA_opal_common_ucx_tls", "any"),
            ("OMPI_MCA_opal_common_ucx_devices", "any"),
        ],
    },
    Setup {
        name: "mpich",
        library: Library::Mpich,
        binding: "core",
        variables: &[("MPIR_CVAR_CH4_NETMOD", "ofi"), ("FI_PROVIDER", "tcp")],
    },
    Setup {
        name: "mpich-ucx",
        library: Library::Mpich,
        binding: "core",
        variables: &[("MPIR_CVAR_CH4_NETMOD", "ucx")],
    },
    Setup {
        name: "mpich-async",
        library: Library::Mpich,
        binding: "none", // its progress thread needs the other core
        variables: &[
            ("MPIR_CVAR_CH4_NETMOD", "ofi"),
            ("FI_PROVIDER", "tcp"),
            ("MPIR_CVAR_ASYNC_PROGRESS", "1"),
        ],
    },
];
const OVER_TCP: Variables =
    &[("UCX_TLS", "tcp,self"), ("UCX_NET_DEVICES", "lo"), ("MPIR_CVAR_NOLOCAL", "1")];

const KERNELS: &str = "mpi_kernels";
const APPS: &str = "mpi_apps";

/// `who` may have a kernel after a colon.
pub fn setup(who: &str) -> Option<&'static Setup> {
    SETUPS.iter().find(|setup| who.split(':').next() == Some(setup.name))
}

impl Setup {
    /// Appends the launcher and the program, which still need a kernel and a size.
    pub fn launch(&self, command: &mut Command, row: &Row) {
        command.arg(self.library.prefix().join("bin/mpiexec"));
        match self.library {
            Library::OpenMpi => command.arg("--allow-run-as-root"),
            Library::Mpich => command.args(["-launcher", "fork", "-hosts", "localhost"]),
        };
        let source = if row.is_program() { APPS } else { KERNELS };
        command.args(["--bind-to", self.binding, "-n", "2"]).arg(self.library.program(source));
        command.envs(self.variables.iter().copied());
        if row.transport == Transport::Tcp {
            command.envs(OVER_TCP.iter().copied());
        }
    }
}

impl Library {
    pub const ALL: [Self; 2] = [Self::OpenMpi, Self::Mpich];

    pub fn name(self) -> &'static str {
        match self {
            Self::OpenMpi => "ompi",
            Self::Mpich => "mpich",
        }
    }

    pub fn prefix(self) -> PathBuf {
        let chosen = env::var_os("PEERS_DIR").and_then(|directory| path::absolute(directory).ok());
        chosen
            .unwrap_or_else(|| env::home_dir().unwrap_or_default().join(".cache/rma-peers"))
            .join(self.name())
    }

    fn program(self, source: &str) -> PathBuf {
        build::target().join("mpi-kernels").join(format!("{}-{source}", self.name()))
    }

    pub fn install(self) -> Result<()> {
        let prefix = self.prefix();
        if prefix.join("include/mpi.h").exists() {
            return Ok(());
        }
        let packages = match self {
            Self::OpenMpi => ["openmpi=5.0", "ucx"],
            Self::Mpich => ["mpich=5.0", "libfabric=2"],
        };
        let mut command = Command::new("micromamba");
        command
            .args(["create", "-q", "-y", "--override-channels", "-c", "conda-forge", "-p"])
            .arg(&prefix);
        process::show(command.args(packages)).map_err(|error| {
            format!(
                "cannot install {} from conda-forge into {}: {error}",
                packages.join(" and "),
                prefix.display()
            )
            .into()
        })
    }

    pub fn compile_kernels(self) -> Result<()> {
        [KERNELS, APPS].into_iter().try_for_each(|source| self.compile(source))
    }

    fn compile(self, source: &str) -> Result<()> {
        let (program, prefix) = (self.program(source), self.prefix().display().to_string());
        program.parent().map_or(Ok(()), fs::create_dir_all)?;
        let mut command = Command::new("gcc");
        // With loop distribution, gcc draws each key of `sort` twice.
        command.args(["-O3", "-fno-tree-loop-distribution", "-o"]).arg(program);
        command.arg(build::here().join(source).with_extension("c"));
        command.args([
            format!("-I{prefix}/include"),
            format!("-L{prefix}/lib"),
            format!("-Wl,-rpath,{prefix}/lib"),
        ]);
        process::text(command.arg("-lmpi")).map(drop)
    }
}
