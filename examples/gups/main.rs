//! HPCC RandomAccess: XORs random values into random words of a table that is split among the ranks.
//!
//! Each update is one word for any rank, so an aggregator gathers them into few messages. The ranks
//! share one stream of updates, and the table ends the same however many they are.

#[path = "../common/job.rs"]
mod job;
#[path = "../common/partition.rs"]
mod partition;
mod stream;
mod table;

use std::process::ExitCode;

use clap::Parser;
use rma_async::{Reduction, World};

use job::Result;
use table::Table;

/// Runs the HPCC RandomAccess benchmark. Without a launcher it starts two ranks.
#[derive(Parser)]
struct Args {
    /// The whole table has 2^N words of 8 bytes
    #[arg(long, value_name = "N", default_value_t = 20, value_parser = log2_size, allow_negative_numbers = true)]
    log2_size: u32,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

fn log2_size(text: &str) -> std::result::Result<u32, String> {
    const MOST: u32 = (usize::MAX / size_of::<u64>()).ilog2();
    match text.parse() {
        Ok(log2 @ ..=MOST) => Ok(log2),
        Ok(log2) => Err(format!("a table of 2^{log2} words overflows the address space")),
        Err(_) => Err(format!("expected a whole number from 0 to {MOST}")),
    }
}

async fn run(world: &World, args: &Args) -> Result<()> {
    let table = Table::new(args.log2_size, world.size());
    let part = table.allocate(world).await?;
    let (mut part, elapsed) = table.update(world, part).await?;
    let sum = part.iter().copied().fold(0, u64::wrapping_add);
    let errors = table.count_errors(world.rank(), &mut part);

    let table_sum = world.allreduce_value(sum, Reduction::SUM).await?;
    let errors = world.allreduce_value(errors, Reduction::SUM).await?;
    let seconds = world.allreduce_value(elapsed.as_secs_f64(), Reduction::MAX).await?;
    if world.rank() != 0 {
        return Ok(());
    }

    let (ranks, transport) = (world.size(), world.endpoint().transport_name());
    let (log2_size, updates) = (args.log2_size, table.updates());
    let gups = updates as f64 / seconds / 1e9;
    if args.json {
        let report = serde_json::json!({
            "log2_size": log2_size, "ranks": ranks, "transport": transport, "updates": updates,
            "seconds": seconds, "gups": gups, "errors": errors, "table_sum": table_sum,
        });
        println!("{report}");
    } else {
        println!("HPCC RandomAccess, 2^{log2_size} words");
        println!("ranks      {ranks} over {transport}");
        println!("updates    {updates} in {seconds:.3} s");
        println!("GUPS       {gups:.6}");
        println!("table sum  {table_sum}");
        println!("errors     {errors}");
    }
    if errors > 0 {
        return Err(format!("{errors} words of the table are wrong").into());
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Args::parse();
    job::run(World::builder(), async |world| run(world, &args).await).await
}
