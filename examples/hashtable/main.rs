//! A distributed hash table, after the one in the foMPI paper: all ranks insert at once, with atomics alone.
//!
//! A key claims its slot by compare-exchange. If another has it, the key takes a cell of that rank's
//! overflow heap by fetch-add, and links it in. The owner's program takes no part.

#[path = "../common/job.rs"]
#[allow(dead_code, reason = "windows need no tokens")]
mod job;
#[path = "../common/partition.rs"]
mod partition;
mod table;

use std::num::NonZeroUsize;
use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use futures::{StreamExt, TryStreamExt, stream};
use rma_async::{Reduction, World};

use job::Result;
use table::Table;

/// The inserts or lookups that a rank has under way at once.
const IN_FLIGHT: usize = 256;

/// Fills a distributed hash table, and looks every key up. Without a launcher it starts two ranks.
#[derive(Parser)]
struct Args {
    /// The keys that each rank inserts
    #[arg(long, value_name = "N", default_value_t = 100_000, value_parser = count, allow_negative_numbers = true)]
    inserts: usize,
    /// The slots of the whole table; fewer mean more collisions [default: one for each key]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    slots: Option<NonZeroUsize>,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

fn count(text: &str) -> std::result::Result<usize, String> {
    text.parse().map_err(|_| format!("expected a whole number from 0 to {}", usize::MAX))
}

fn value_of(key: u64) -> u64 {
    !key.rotate_left(32)
}

async fn run(world: &World, args: &Args) -> Result<()> {
    let (ranks, inserts) = (world.size(), args.inserts);
    let keys = inserts.checked_mul(ranks).ok_or_else(|| {
        format!("a table for {ranks} times {inserts} keys is too large for the address space")
    })?;
    let slots = args.slots.map_or(keys.max(1), NonZeroUsize::get);
    let table = Table::new(world, slots, keys).await?;
    let keys_of = |rank| stream::iter((1..=inserts).map(move |i| (rank * inserts + i) as u64));

    world.barrier().await?;
    let start = Instant::now();
    let inserting = keys_of(world.rank()).map(|key| table.insert(key, value_of(key)));
    inserting.buffer_unordered(IN_FLIGHT).try_collect::<()>().await?;
    // Ours have landed, and the barrier says that everyone's have.
    world.barrier().await?;
    let elapsed = start.elapsed();

    let is_there = async |key| Result::Ok(table.look_up(key).await? == Some(value_of(key)));
    let lookups = keys_of((world.rank() + 1) % ranks).map(is_there).buffer_unordered(IN_FLIGHT);
    let found = lookups.try_fold(0, async |found, is| Ok(found + u64::from(is))).await?;
    let collisions = table.free().await?;

    let found = world.allreduce_value(found, Reduction::SUM).await?;
    let collisions = world.allreduce_value(collisions, Reduction::SUM).await?;
    let seconds = world.allreduce_value(elapsed.as_secs_f64(), Reduction::MAX).await?;
    if world.rank() != 0 {
        return Ok(());
    }

    let transport = world.endpoint().transport_name();
    // A coarse clock may not have ticked.
    let inserts_per_s = keys as f64 / seconds.max(1e-9);
    if args.json {
        let report = serde_json::json!({
            "inserts": inserts, "slots": slots, "ranks": ranks, "transport": transport,
            "seconds": seconds, "inserts_per_s": inserts_per_s,
            "collisions": collisions, "found": found,
        });
        println!("{report}");
    } else {
        println!("Hash table, {slots} slots");
        println!("ranks       {ranks} over {transport}");
        println!("inserts     {keys} in {seconds:.3} s, {inserts_per_s:.0} a second");
        println!("collisions  {collisions}");
        println!("found       {found} of {keys}");
    }
    if found != keys as u64 {
        return Err(format!("only {found} of {keys} keys were found with their values").into());
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Args::parse();
    job::run(World::builder(), async |world| run(world, &args).await).await
}
