//! `rma-bench KERNEL SIZE`: measures one operation between two ranks, and prints one line of JSON.
//!
//! It uses the safe public API with default settings, from a tokio task.

mod kernels;
mod stamp;
mod timing;

use std::process::ExitCode;

use clap::Parser;
use rma_async::World;
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use kernels::Kernel;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Measures one operation between two ranks. Without a launcher it starts them itself.
#[derive(Parser)]
#[command(version)]
struct Args {
    #[arg(ignore_case = true)]
    kernel: Kernel,
    /// Bytes in each operation
    size: usize,
}

/// Pins this thread, as MPI's launcher pins its ranks. The progress thread is running already, and stays free.
fn pin(rank: usize) -> Result<()> {
    let allowed = sched_getaffinity(None)?;
    let cpus: Vec<usize> = (0..CpuSet::MAX_CPU).filter(|&cpu| allowed.is_set(cpu)).collect();
    let mut one = CpuSet::new();
    one.set(cpus[rank % cpus.len()]);
    Ok(sched_setaffinity(None, &one)?)
}

async fn run(Args { kernel, size }: Args) -> Result<()> {
    let world = World::init_or_spawn(2).await?;
    if world.size() != 2 {
        return Err(format!("the kernels need 2 ranks, not {}", world.size()).into());
    }
    pin(world.rank())?;
    let figure = kernel.measure(&world, size).await?;
    let rank = world.rank();
    // A check that fails on either rank fails this, so no wrong figure is printed.
    world.close().await?;
    if rank == 0 {
        let transfer =
            figure.transfer_ns.map(|ns| format!(r#","transfer_ns":{ns:.0}"#)).unwrap_or_default();
        let (value, unit) = (figure.value, figure.unit);
        println!(
            r#"{{"kernel":"{kernel}","size":{size},"value":{value:.2},"unit":"{unit}"{transfer}}}"#
        );
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    match tokio::spawn(run(Args::parse())).await.unwrap_or_else(|panic| Err(panic.into())) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rma-bench: {error}");
            ExitCode::FAILURE
        }
    }
}
