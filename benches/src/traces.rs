//! Replays traces of remote allocations under each fit.
//!
//! A step frees one block and allocates another. The fit is a setting, so rank 0 makes an endpoint for
//! each case and connects that to rank 1.

use std::time::Instant;

use rma_async::{Address, Endpoint, Fit, Peer, RemoteBox, World};

use crate::Result;
use crate::stamp::ensure;
use crate::timing::{ROUNDS, median};

const FITS: [(&str, Fit); 3] = [("next", Fit::Next), ("best", Fit::Best), ("worst", Fit::Worst)];
const ADDRESS: u64 = 1;
/// In each round, and how often within that the fragmentation is sampled, off the clock.
const STEPS: usize = 20_000;
const SAMPLES: usize = 20;

#[derive(Clone, Copy)]
struct Trace {
    name: &'static str,
    live: usize,
    /// Sizes are spread evenly over the logarithms from 64 bytes to this, or else are all the same.
    largest: usize,
    /// Whether they vary, and a random block is freed rather than the oldest.
    is_irregular: bool,
}

/// With a `size` of 16 KiB, the first two keep about three quarters of one lease alive.
fn traces(size: usize) -> [Trace; 3] {
    [
        Trace { name: "regular", live: 256, largest: size / 16 * 3, is_irregular: false },
        Trace { name: "irregular", live: 256, largest: size, is_irregular: true },
        Trace { name: "crowded", live: 100_000, largest: size.min(1024), is_irregular: true },
    ]
}

/// The same on every run.
struct Random(u64);

impl Random {
    fn fraction(&mut self) -> f64 {
        self.0 =
            self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        (self.0 >> 11) as f64 / (1u64 << 53) as f64
    }
}

impl Trace {
    /// Which block each step replaces, and by what size. The first `live` steps fill the places in order.
    fn steps(self) -> Vec<(usize, usize)> {
        let (mut random, ratio) = (Random(1), (self.largest as f64 / 64.0).max(1.0));
        let step = |index: usize| match self.is_irregular {
            false => (index % self.live, self.largest),
            true => {
                let place = if index < self.live {
                    index
                } else {
                    (random.fraction() * self.live as f64) as usize
                };
                (place, ((64.0 * ratio.powf(random.fraction())) as usize).min(self.largest))
            }
        };
        (0..self.live + ROUNDS * STEPS).map(step).collect()
    }
}

async fn replay(
    owner: &Peer,
    blocks: &mut [Option<RemoteBox<u8>>],
    steps: &[(usize, usize)],
) -> Result<()> {
    for &(place, size) in steps {
        blocks[place] = None;
        blocks[place] = Some(owner.try_alloc(size).await?);
    }
    Ok(())
}

/// Gives the time of a step, the mean fragmentation, and the most that was leased.
async fn run(owner: &Peer, trace: Trace) -> Result<(f64, f64, usize)> {
    let (steps, mut blocks) = (trace.steps(), Vec::from_iter((0..trace.live).map(|_| None)));
    let (mut times, mut fragmentation, mut leased) = (Vec::new(), 0.0, 0);
    replay(owner, &mut blocks, &steps[..trace.live]).await?;
    for round in steps[trace.live..].chunks(STEPS) {
        let mut seconds = 0.0;
        for part in round.chunks(STEPS / SAMPLES) {
            let start = Instant::now();
            replay(owner, &mut blocks, part).await?;
            seconds += start.elapsed().as_secs_f64();
            let stats = owner.alloc_stats();
            (fragmentation, leased) =
                (fragmentation + stats.fragmentation(), leased.max(stats.leased()));
        }
        times.push(seconds / STEPS as f64 * 1e9);
    }
    let used: usize =
        blocks.iter().flatten().map(|block| block.len().max(1).next_multiple_of(64)).sum();
    let stats = owner.alloc_stats();
    ensure(
        (stats.blocks(), stats.used()) == (trace.live, used),
        "the allocator lost track of a block",
    )?;
    Ok((median(times), fragmentation / (ROUNDS * SAMPLES) as f64, leased))
}

/// Gives a line of JSON for each trace and fit.
pub async fn measure(world: &World, size: usize) -> Result<Vec<String>> {
    let (peer, mut lines) = (world.peer(1 - world.rank())?, Vec::new());
    if world.rank() == 1 {
        let listener = world.endpoint().listen("127.0.0.1:0")?;
        peer.send_slice(ADDRESS, listener.address().to_string().as_bytes()).await?;
        world.barrier().await?;
        return Ok(lines);
    }
    let address: Address = std::str::from_utf8(&peer.recv::<u8>(ADDRESS).await?)?.parse()?;
    for (trace, (name, fit)) in
        traces(size).into_iter().flat_map(|trace| FITS.map(|fit| (trace, fit)))
    {
        let owner = Endpoint::builder().fit(fit).endpoint()?.connect(&address).await?;
        let (ns, fragmentation, leased) = run(&owner, trace).await?;
        owner.close().await?;
        lines.push(format!(
            r#"{{"kernel":"alloc-trace","size":{size},"trace":"{}","fit":"{name}","value":{ns:.2},"unit":"ns","fragmentation":{fragmentation:.3},"leased":{leased}}}"#,
            trace.name
        ));
    }
    world.barrier().await?;
    Ok(lines)
}
