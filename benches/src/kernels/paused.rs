//! Rank 0 sends a message after each pause, and rank 1 answers: how soon, and what its waiting costs.

use std::num::NonZero;
use std::time::{Duration, Instant};

use rma_async::World;
use rustix::thread::set_current_timer_slack;

use super::idle::cpu_seconds;
use super::{DATA, Figure};
use crate::figure::Percentiles;
use crate::stamp::{self, ensure};
use crate::timing::agree;
use crate::{Result, singly};

/// It ends once it has run this long, which it checks after every so many round trips.
const SECONDS: f64 = 0.5;
const BATCH: u64 = 100;

/// The median round trip, and the share of a core that all the threads of rank 1 use.
pub async fn round_trip(world: &World, size: usize, pause: Duration) -> Result<Figure> {
    let (peer, mut buffer) = (world.peer(1 - world.rank())?, stamp::buffer(world, size, 0)?);
    let (mut times, mut trip) = (Vec::new(), 0u64);
    // By default a sleep may last 50 µs too long.
    set_current_timer_slack(NonZero::new(1))?;
    world.barrier().await?;
    let (start, cpu) = (Instant::now(), cpu_seconds());
    while trip == 0
        || !trip.is_multiple_of(BATCH)
        || agree(world, start.elapsed().as_secs_f64()).await? < SECONDS
    {
        trip += 1;
        if world.rank() == 0 {
            // Tokio's timers count whole milliseconds.
            std::thread::sleep(pause);
            stamp::write(&mut buffer, 2 * trip - 1);
            let sent = Instant::now();
            buffer = peer.send(DATA, buffer).await?;
            buffer = peer.recv_into(DATA, buffer).await?.into_buffer();
            times.push(sent.elapsed().as_secs_f64() * 1e9);
            ensure(stamp::read(&buffer) == stamp::expected(size, 2 * trip), "an answer is wrong")?;
        } else {
            buffer = peer.recv_into(DATA, buffer).await?.into_buffer();
            stamp::write(&mut buffer, 2 * trip);
            buffer = peer.send(DATA, buffer).await?;
        }
    }
    let share = (cpu_seconds() - cpu) / start.elapsed().as_secs_f64();
    let cpu_percent = Some(100.0 * world.broadcast_value(1, share).await?);
    stamp::check(world, &buffer, 2 * trip)?;
    let percentiles = (world.rank() == 0).then(|| Percentiles::new(times, singly::clock_ns()));
    Ok(Figure { cpu_percent, percentiles, ..Figure::ns(percentiles.map_or(0.0, |all| all.p50)) })
}
