//! `rma-bench KERNEL SIZE`: measures one operation between two ranks, and prints a line of JSON.
//!
//! It uses the safe public API with default settings, from a tokio task.

mod kernels;
mod stamp;
mod threads;
mod timing;
mod traces;

use std::process::ExitCode;

use clap::Parser;
use rma_async::World;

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

async fn run(Args { kernel, size }: Args) -> Result<()> {
    let world = World::init_or_spawn(2).await?;
    if world.size() != 2 {
        return Err(format!("the kernels need 2 ranks, not {}", world.size()).into());
    }
    let lines = kernel.measure(&world, size).await?;
    let rank = world.rank();
    // A check that fails on either rank fails this, so no wrong figure is printed.
    world.close().await?;
    if rank == 0 {
        lines.iter().for_each(|line| println!("{line}"));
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
