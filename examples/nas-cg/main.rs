//! NAS CG: estimates an eigenvalue of a random sparse matrix, and checks it against NASA's.
//!
//! The rows are split among the ranks. In each product a rank fetches the vector entries that it
//! needs from their owners, and meanwhile multiplies those that it has. `exchange.rs` moves the
//! entries, and `solver.rs` overlaps that with the arithmetic.

mod class;
mod exchange;
mod generate;
#[path = "../common/job.rs"]
mod job;
mod matrix;
#[path = "../common/nas_random.rs"]
mod nas_random;
#[path = "../common/partition.rs"]
mod partition;
mod solver;

use std::process::ExitCode;

use clap::Parser;
use rma_async::{Reduction, World};

use class::Class;
use job::Result;
use solver::{Outcome, Solver};

const ITERATIONS: usize = 15;

/// Runs the NAS CG benchmark. Without a launcher it starts two ranks.
#[derive(Parser)]
struct Args {
    /// The problem size: 1,400, 7,000 or 14,000 rows
    #[arg(long, ignore_case = true, default_value = "S")]
    class: Class,
    /// Fetch each entry with a get of its own, instead of one get for each owner
    #[arg(long)]
    no_aggregate: bool,
    /// Await the fetches before multiplying the local part
    #[arg(long)]
    no_overlap: bool,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

async fn run(world: &World, args: &Args) -> Result<()> {
    let (class, aggregate, overlap) = (args.class, !args.no_aggregate, !args.no_overlap);
    let problem = class.problem();
    let mut solver = Solver::new(world, &problem, aggregate, overlap).await?;
    // An untimed iteration faults pages in, and sends the layouts.
    solver.run(1).await?;
    let Outcome { zeta, elapsed, waited } = solver.run(ITERATIONS).await?;
    let seconds = world.allreduce_value(elapsed.as_secs_f64(), Reduction::MAX).await?;
    let wait_seconds = world.allreduce_value(waited.as_secs_f64(), Reduction::MAX).await?;
    if world.rank() != 0 {
        return Ok(());
    }

    let (ranks, transport) = (world.size(), world.endpoint().transport_name());
    let verified = problem.is_solved_by(zeta);
    if args.json {
        let report = serde_json::json!({
            "class": format!("{class:?}"), "ranks": ranks, "transport": transport,
            "aggregate": aggregate, "overlap": overlap, "zeta": zeta, "verified": verified,
            "seconds": seconds, "wait_seconds": wait_seconds,
        });
        println!("{report}");
    } else {
        let gets = if aggregate { "one for each owner" } else { "one for each entry" };
        let when = if overlap { "during" } else { "before" };
        println!("NAS CG class {class:?}, {} rows", problem.rows);
        println!("ranks     {ranks} over {transport}");
        println!("gets      {gets}, {when} the local product");
        println!("time      {seconds:.3} s, of which a rank waited up to {wait_seconds:.3} s");
        println!("zeta      {zeta:.13}");
        println!("verified  {}", if verified { "yes" } else { "no" });
    }
    if !verified {
        return Err(format!("zeta is {zeta}, but NASA's is {}", problem.zeta).into());
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Args::parse();
    let mut builder = World::builder();
    if args.no_aggregate {
        // Otherwise the library would put the small gets into shared messages by itself.
        builder = builder.coalescing(false);
    }
    job::run(builder, async |world| run(world, &args).await).await
}
