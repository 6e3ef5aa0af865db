//! `rma-bench KERNEL SIZE` measures one operation between two ranks, and prints a line of JSON.
//! With no arguments it prints a table by size.
//!
//! It uses the safe public API with default settings, from a tokio task.

mod figure;
mod kernels;
mod singly;
mod stamp;
mod table;
mod threads;
mod timing;
mod traces;
mod units;

use std::io::{self, Write};
use std::process::ExitCode;
use std::time::Duration;

use clap::{Parser, ValueEnum};
use rma_async::World;
use tokio::runtime::Builder;

use kernels::{Kernel, Options};
use units::{parse_size, parse_time};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// Measures operations between two ranks. Without a launcher it starts them itself.
///
/// With no kernel it prints a table of latency and bandwidth by size, which takes about a minute, and
/// fits a model to each operation. With a kernel it prints a line of JSON.
#[derive(Parser)]
#[command(version)]
struct Args {
    #[arg(ignore_case = true, requires = "size")]
    kernel: Option<Kernel>,
    /// Bytes in each operation, such as 8, 4k or 64MiB
    #[arg(value_parser = parse_size)]
    size: Option<usize>,
    /// The largest size in the table
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "4MiB", conflicts_with = "kernel")]
    max_size: usize,
    /// The tokio runtime that runs the kernel's task [default: multi for calls, unpinned for pages and files, and otherwise single]
    #[arg(long, ignore_case = true)]
    runtime: Option<Runtime>,
    /// Also time operations one by one, and report their p50 and p99
    #[arg(long, requires = "kernel")]
    percentiles: bool,
    /// How long the kernels `paused` and `call-paced` pause before each message, if not 1ms
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    pause: Option<Duration>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Runtime {
    /// One thread, pinned to a core as MPI's ranks are
    Single,
    /// One thread, on any core
    Unpinned,
    /// A worker for each core, none of them pinned, as under `#[tokio::main]`
    Multi,
}

impl Args {
    fn runtime(&self) -> Runtime {
        self.runtime.unwrap_or(match self.kernel {
            Some(kernel) if kernel.is_call() => Runtime::Multi,
            Some(kernel) if kernel.is_over_a_connection() => Runtime::Unpinned,
            _ => Runtime::Single,
        })
    }

    fn check(&self) -> Result<()> {
        match self.kernel {
            Some(kernel) if self.percentiles && !kernel.has_percentiles() => {
                Err(format!("{kernel} repeats no single operation, so it has no percentiles")
                    .into())
            }
            kernel
                if self.pause.is_some()
                    && !matches!(kernel, Some(Kernel::Paused | Kernel::CallPaced)) =>
            {
                Err("--pause is only for the kernels `paused` and `call-paced`".into())
            }
            Some(Kernel::CallPaced) if self.pause == Some(Duration::ZERO) => {
                Err("--pause must be more than 0; `call-lat` makes calls without a pause".into())
            }
            _ if self.max_size == 0 => Err("--max-size must be at least 1".into()),
            _ => Ok(()),
        }
    }
}

async fn run(args: Args) -> Result<()> {
    let world = World::init_or_spawn(2).await?;
    if world.size() != 2 {
        return Err(format!("the kernels need 2 ranks, not {}", world.size()).into());
    }
    // The threads of that kernel would inherit the one core.
    if args.runtime() == Runtime::Single && args.kernel != Some(Kernel::Threads) {
        timing::pin(world.rank())?;
    }
    let pause = args.pause.unwrap_or(Duration::from_millis(1));
    let options = Options { percentiles: args.percentiles, pause };
    let lines = match args.kernel.zip(args.size) {
        Some((kernel, size)) => kernel.measure(&world, size, options).await?,
        None => table::measure(&world, args.max_size, options).await?,
    };
    let rank = world.rank();
    // A check that fails on either rank fails this, so no wrong figure is printed.
    world.close().await?;
    if rank == 0 {
        lines.iter().try_for_each(|line| writeln!(io::stdout(), "{line}"))?;
    }
    Ok(())
}

fn start(args: Args) -> Result<()> {
    args.check()?;
    let mut builder = match args.runtime() {
        Runtime::Single | Runtime::Unpinned => Builder::new_current_thread(),
        Runtime::Multi => Builder::new_multi_thread(),
    };
    let runtime = builder.enable_all().build()?;
    runtime.block_on(runtime.spawn(run(args)))?
}

fn main() -> ExitCode {
    match start(Args::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("rma-bench: {error}");
            ExitCode::FAILURE
        }
    }
}
