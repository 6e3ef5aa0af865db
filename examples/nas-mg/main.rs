//! NAS MG: solves a Poisson problem by multigrid, and checks the norm of the residual against NASA's.
//!
//! Each rank has a block of every grid in a window, and computes on it in place. In a read-only
//! epoch it gets its neighbours' faces, edges and corners, and meanwhile computes the points that
//! need none of them. `grid.rs` has all of that communication.

mod block;
mod class;
mod generate;
mod grid;
#[path = "../common/job.rs"]
#[allow(dead_code, reason = "windows need no tokens")]
mod job;
mod kernels;
#[path = "../common/nas_random.rs"]
mod nas_random;
mod solver;

use std::process::ExitCode;

use clap::Parser;
use rma_async::{Reduction, World};

use class::Class;
use job::Result;
use solver::{Outcome, Solver};

const CYCLES: usize = 4;

/// Runs the NAS MG benchmark on 1, 2, 4 or 8 ranks. Without a launcher it starts two.
#[derive(Parser)]
struct Args {
    /// The problem size: 32^3, 128^3 or 256^3 points
    #[arg(long, ignore_case = true, default_value = "S")]
    class: Class,
    /// Await the halos before computing the interior
    #[arg(long)]
    no_overlap: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

async fn run(world: &World, args: &Args) -> Result<()> {
    let (class, overlap) = (args.class, !args.no_overlap);
    let problem = class.problem();
    let mut solver = Solver::new(world, problem.side, overlap).await?;
    // An untimed cycle faults pages in, finds the neighbours' windows, and sends the layouts.
    solver.run(1).await?;
    let Outcome { norm, elapsed, waited } = solver.run(CYCLES).await?;
    let seconds = world.allreduce_value(elapsed.as_secs_f64(), Reduction::MAX).await?;
    let wait_seconds = world.allreduce_value(waited.as_secs_f64(), Reduction::MAX).await?;
    if world.rank() != 0 {
        return Ok(());
    }

    let (ranks, transport) = (world.size(), world.endpoint().transport_name());
    let verified = problem.is_solved_by(norm);
    if args.json {
        let report = serde_json::json!({
            "class": format!("{class:?}"), "ranks": ranks, "transport": transport,
            "overlap": overlap, "norm": norm, "verified": verified,
            "seconds": seconds, "wait_seconds": wait_seconds,
        });
        println!("{report}");
    } else {
        let when = if overlap { "during" } else { "before" };
        println!("NAS MG class {class:?}, {}^3 points", problem.side);
        println!("ranks     {ranks} over {transport}");
        println!("halos     {when} the interior");
        println!("time      {seconds:.3} s, of which a rank waited up to {wait_seconds:.3} s");
        println!("norm      {norm:.12e}");
        println!("verified  {}", if verified { "yes" } else { "no" });
    }
    if !verified {
        return Err(format!("the norm is {norm:e}, but NASA's is {:e}", problem.norm).into());
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Args::parse();
    job::run(World::builder(), async |world| run(world, &args).await).await
}
