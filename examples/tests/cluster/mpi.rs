//! A program that already has MPI makes its world through `MPI_Allgather`.
#![allow(unsafe_code)]

use std::env;
use std::ffi::c_int;

use libloading::Library;
use rma_async::{Result, World};

use crate::launchers::ISOLATED;
use crate::programs::watched;
use crate::support::processes::number_from_env;

const RANKS: usize = 3;
const FINISHED: &str = "this rank finished";

/// MPICH, initialised.
struct Mpi(Library);

impl Mpi {
    /// These handles are fixed by MPICH's ABI.
    const COMM_WORLD: c_int = 0x4400_0000;
    const BYTE: c_int = 0x4c00_010d;

    fn init() -> Self {
        // SAFETY: this is the signature of `MPI_Init`, which accepts null for both arguments.
        unsafe {
            let library = Library::new("libmpich.so.12").expect("the package mpich is installed");
            let init = library.get::<unsafe extern "C" fn(usize, usize) -> c_int>(b"MPI_Init");
            assert_eq!(init.unwrap()(0, 0), 0);
            Self(library)
        }
    }

    fn allgather(&self, ours: &[u8], all: &mut [u8]) -> Result<(), String> {
        type Call =
            unsafe extern "C" fn(*const u8, c_int, c_int, *mut u8, c_int, c_int, c_int) -> c_int;
        assert_eq!(all.len(), RANKS * ours.len());
        let (from, to, len) = (ours.as_ptr(), all.as_mut_ptr(), ours.len() as c_int);
        // SAFETY: this is the signature of `MPI_Allgather`, and `all` has room for every rank.
        let status = unsafe {
            let call = self.0.get::<Call>(b"MPI_Allgather").unwrap();
            call(from, len, Self::BYTE, to, len, Self::BYTE, Self::COMM_WORLD)
        };
        if status == 0 { Ok(()) } else { Err(format!("status {status}")) }
    }

    fn finalize(self) {
        // SAFETY: this is the signature of `MPI_Finalize`.
        let status =
            unsafe { self.0.get::<unsafe extern "C" fn() -> c_int>(b"MPI_Finalize").unwrap()() };
        assert_eq!(status, 0);
        // It may have left threads and exit handlers.
        std::mem::forget(self);
    }
}

async fn pass_round_the_ring(world: World) -> Result<()> {
    assert_eq!(world.endpoint().transport_name(), "shm+tcp");
    let (next, last) = ((world.rank() + 1) % RANKS, (world.rank() + RANKS - 1) % RANKS);
    world.peer(next)?.send_value(1, world.rank()).await?;
    assert_eq!(world.peer(last)?.recv_value::<usize>(1).await?, last);
    world.close().await
}

#[test]
fn a_world_is_made_through_mpi_allgather() {
    if env::var_os("PMI_RANK").is_some() {
        let (mpi, rank) = (Mpi::init(), number_from_env("PMI_RANK"));
        let builder = World::builder().host_id((rank / 2).to_string());
        let world =
            builder.init_with_allgather(rank, RANKS, |ours, all| Ok(mpi.allgather(ours, all)?));
        futures::executor::block_on(pass_round_the_ring(world.unwrap())).unwrap();
        mpi.finalize();
        return eprintln!("{FINISHED}");
    }
    let mut command = watched(ISOLATED);
    command.args(["mpiexec.hydra", "-n", &RANKS.to_string()]).arg(env::current_exe().unwrap());
    command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
    let output = command.output().unwrap();
    let finished = String::from_utf8_lossy(&output.stderr).matches(FINISHED).count();
    assert!(output.status.success() && finished == RANKS, "{output:?}");
}
