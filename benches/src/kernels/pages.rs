//! Moves random pages between two pools over a connection. Rank 1 exposes and revokes them for each request.

use std::time::Instant;

use rma_async::{Endpoint, Peer, Pool, World};

use super::{DATA, TOKEN, connect};
use crate::Result;
use crate::figure::Figure;
use crate::timing::median;

const POOL: usize = 4096;
const MOVED: usize = 1024;
const WARM_UP: u64 = 3;
const ROUNDS: u64 = 15;

/// The page that a rank starts with at `number`.
fn original(rank: usize, number: usize, size: usize) -> impl Iterator<Item = u8> {
    let label = (rank as u64) << 56 | (number as u64) << 24;
    (label..).flat_map(u64::to_le_bytes).take(size)
}

/// The pages of `rank` that take part in a round.
fn picks(rank: usize, round: u64) -> Vec<usize> {
    let mut numbers: Vec<_> = (0..POOL).collect();
    fastrand::Rng::with_seed(2 * round + rank as u64).shuffle(&mut numbers);
    numbers.truncate(MOVED);
    numbers
}

/// The clock runs from the request until the target has its pages back.
async fn request(peer: &Peer, pool: &Pool<u8>, is_put: bool, round: u64) -> Result<f64> {
    let (numbers, start) = (picks(0, round), Instant::now());
    peer.send_value(TOKEN, round).await?;
    let (pages, remote) = (pool.take(numbers)?, peer.attach(peer.recv_value(TOKEN).await?).await?);
    if is_put { remote.put_notify(0, pages, DATA) } else { remote.get_notify(0, pages, DATA) }
        .await?;
    peer.recv_value::<u64>(DATA).await?;
    Ok(start.elapsed().as_nanos() as f64)
}

async fn serve(peer: &Peer, pool: &Pool<u8>, round: u64) -> Result<()> {
    let numbers = picks(1, round);
    peer.recv_value::<u64>(TOKEN).await?;
    let region = peer.endpoint().expose(pool.take(numbers)?)?;
    peer.send_value(TOKEN, region.grant(peer)?).await?;
    peer.notified(DATA).await?;
    region.revoke().await?;
    Ok(peer.send_value(DATA, round).await?)
}

pub async fn measure(world: &World, is_put: bool, size: usize) -> Result<Figure> {
    let (rank, peer) = (world.rank(), connect(world, &Endpoint::new()?).await?);
    let mut memory = Vec::new();
    memory.try_reserve_exact(size.saturating_mul(POOL))?;
    (0..POOL).for_each(|number| memory.extend(original(rank, number, size)));
    let pool = peer.endpoint().pool(memory, size)?;
    // The rank and the number of the original that each page should be a copy of.
    let mut expected: Vec<_> = (0..POOL).map(|number| (rank, number)).collect();
    let mut times = Vec::new();
    for round in 0..WARM_UP + ROUNDS {
        world.barrier().await?;
        match rank {
            0 => times.push(request(&peer, &pool, is_put, round).await?),
            _ => serve(&peer, &pool, round).await?,
        }
        if rank == usize::from(is_put) {
            let moves = picks(rank, round).into_iter().zip(picks(1 - rank, round));
            moves.for_each(|(to, from)| expected[to] = (1 - rank, from));
            let is_right = |(page, &(rank, number)): (&[u8], _)| {
                page.iter().copied().eq(original(rank, number, size))
            };
            if !pool.take(0..POOL)?.iter().zip(&expected).all(is_right) {
                return Err(format!("round {round} has left wrong data").into());
            }
        }
    }
    peer.close().await?;
    Ok(if rank == 0 {
        Figure::ns(median(times.split_off(WARM_UP as usize)))
    } else {
        Figure::default()
    })
}
