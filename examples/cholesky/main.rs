//! A tiled Cholesky factorisation as a dataflow of tasks, with no barrier between its steps.
//!
//! Each potrf, trsm, syrk and gemm is a tokio task that awaits its tiles, from this rank or another,
//! and then computes on a rayon pool. `factorise.rs` lists the tasks, `flow.rs` runs them, and
//! `post.rs` moves the tiles.

mod factorise;
mod flow;
#[path = "../common/job.rs"]
#[allow(dead_code, reason = "messages need no tokens")]
mod job;
mod kernels;
mod matrix;
mod pool;
mod post;
mod residual;
mod tiling;

use std::process::ExitCode;
use std::time::Instant;

use clap::Parser;
use rma_async::{Reduction, World};

use flow::Flow;
use job::Result;
use pool::Pool;
use post::Post;
use tiling::Tiling;

const TOLERANCE: f64 = 1e-12;

/// Factorises a positive definite matrix, and checks the result. Without a launcher it starts two ranks.
///
/// Each rank computes on a thread for each core, or on RAYON_NUM_THREADS.
#[derive(Parser)]
struct Args {
    /// The order of the matrix
    #[arg(long, value_name = "N", default_value_t = 1024, value_parser = size, allow_negative_numbers = true)]
    n: usize,
    /// The order of a tile; it need not divide N
    #[arg(long, value_name = "B", default_value_t = 128, value_parser = size, allow_negative_numbers = true)]
    tile: usize,
    /// Print one line of JSON
    #[arg(long)]
    json: bool,
}

fn size(text: &str) -> std::result::Result<usize, String> {
    let size = text.parse().ok().filter(|&size| size > 0);
    size.ok_or_else(|| format!("expected a whole number from 1 to {}", usize::MAX))
}

async fn run(world: &World, args: &Args) -> Result<()> {
    let (n, tile, ranks) = (args.n, args.tile, world.size());
    let tiling = Tiling::new(n, tile, ranks)?;
    matrix::check_room(world, tiling)?;
    let (post, pool) = (Post { world: world.clone(), tiling }, Pool::new()?);
    let tiles = matrix::generate(world, tiling, &pool).await?;
    let mut flow = Flow::new(post.clone(), pool.clone(), tiles);

    world.barrier().await?;
    let start = Instant::now();
    factorise::submit_all(&mut flow, tiling, world.rank()).await?;
    let factor = flow.finish().await?;
    let seconds = world.allreduce_value(start.elapsed().as_secs_f64(), Reduction::MAX).await?;

    let residual = residual::relative(&post, &pool, factor).await?;
    if world.rank() != 0 {
        return Ok(());
    }

    let transport = world.endpoint().transport_name();
    // A coarse clock may not have ticked.
    let gflops = (n as f64).powi(3) / 3.0 / seconds.max(1e-9) / 1e9;
    let verified = residual < TOLERANCE;
    if args.json {
        let report = serde_json::json!({
            "n": n, "tile": tile, "ranks": ranks, "transport": transport,
            "seconds": seconds, "gflops": gflops, "residual": residual, "verified": verified,
        });
        println!("{report}");
    } else {
        let (rows, columns) = tiling.grid();
        println!("Cholesky, order {n} in tiles of {tile}");
        println!("ranks     {ranks} over {transport}, as {rows} by {columns}");
        println!("time      {seconds:.3} s, {gflops:.2} Gflop/s");
        println!("residual  {residual:.2e}");
        println!("verified  {}", if verified { "yes" } else { "no" });
    }
    if !verified {
        return Err(format!("the residual is {residual:e}, not under {TOLERANCE:e}").into());
    }
    Ok(())
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let args = Args::parse();
    job::run(World::builder(), async |world| run(world, &args).await).await
}
