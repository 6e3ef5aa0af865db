//! Rank 0 gets from rank 1, which computes without yielding.

use std::time::{Duration, Instant};

use rma_async::World;

use super::{Figure, exchange};
use crate::Result;
use crate::stamp::{self, ensure};
use crate::timing::{compute, steps_for};

const STAMP: u64 = 0x0123_4567_89ab_cdef;
const COMPUTE_SECONDS: f64 = 0.2;
/// The gets start after this, and stop well before the computation does.
const HEAD_START: Duration = Duration::from_millis(5);
const GETTING: Duration = Duration::from_millis(150);

/// The mean time of a get.
pub async fn target(world: &World, size: usize) -> Result<Figure> {
    let (_ours, source) = exchange(world, stamp::buffer(world, size, STAMP)?).await?;
    let steps = steps_for(COMPUTE_SECONDS);
    let mut buffer = source.get(0, world.buf(size)?).await?;
    world.barrier().await?;
    let (mut gets, mut sum, mut elapsed) = (0, 0u64, Duration::ZERO);
    if world.rank() == 1 {
        compute(steps);
    } else {
        tokio::time::sleep(HEAD_START).await;
        let start = Instant::now();
        while elapsed < GETTING {
            stamp::write(&mut buffer, 0);
            buffer = source.get(0, buffer).await?;
            sum = sum.wrapping_add(stamp::read(&buffer));
            (gets, elapsed) = (gets + 1, start.elapsed());
        }
    }
    world.barrier().await?;
    ensure(sum == stamp::expected(size, STAMP).wrapping_mul(gets), "a get missed its stamp")?;
    stamp::check(world, &buffer, STAMP)?;
    Ok(Figure::ns(elapsed.as_secs_f64() * 1e9 / gets.max(1) as f64))
}
