//! One step of a bucket sort: each rank draws keys, sends each to the rank that has its bucket, and counts those it gets.

use rma_async::{Buf, Peer, Reduction, World};

use super::{DATA, Figure, take};
use crate::Result;
use crate::timing::{Steps, ns_per_step};

const KEY_BITS: u32 = 14;
const BUCKET: usize = 1 << KEY_BITS;

struct Sort {
    rank: usize,
    ranks: usize,
    peer: Peer,
    step: u64,
    keys: Vec<u32>,
    grouped: Option<Buf<u32>>,
    room: Option<Buf<u32>>,
    counts: Box<[u32; BUCKET]>,
    /// The sum of the keys that this rank has drawn last.
    sum: u64,
}

/// Draws skewed keys, and groups them by their rank. Gives their sum, and where the second group starts.
#[inline(never)]
fn deal(mut state: u64, ranks: usize, keys: &mut [u32], grouped: &mut [u32]) -> (u64, usize) {
    let (mut sum, mut counts, span) = (0, [0; 2], (ranks as u32) << KEY_BITS);
    for key in keys.iter_mut() {
        state =
            state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        *key = ((state >> 40) as u32 % span) >> (!state >> 38 & !state >> 39 & 1);
        counts[(*key >> KEY_BITS) as usize] += 1;
        sum += u64::from(*key);
    }
    let mut next = [0, counts[0]];
    for &key in keys.iter() {
        let at = &mut next[(key >> KEY_BITS) as usize];
        grouped[*at] = key;
        *at += 1;
    }
    (sum, counts[0])
}

#[inline(never)]
fn tally(counts: &mut [u32; BUCKET], keys: &[u32]) {
    keys.iter().for_each(|&key| counts[key as usize % BUCKET] += 1);
}

impl Steps for Sort {
    async fn run(&mut self, steps: u64) -> Result<()> {
        for step in self.step..self.step + steps {
            let (mut low, middle);
            low = take(&mut self.grouped)?;
            (self.sum, middle) =
                deal(step * 1000 + self.rank as u64, self.ranks, &mut self.keys, &mut low);
            self.counts.fill(0);
            let high = low.split_off(middle)?;
            let (ours, theirs) = if self.rank == 0 { (low, high) } else { (high, low) };
            let receive = self.peer.recv_into(DATA, take(&mut self.room)?);
            let send = self.peer.send(DATA, theirs);
            tally(&mut self.counts, &ours);
            let (message, theirs) = (receive.await?, send.await?);
            tally(&mut self.counts, &message);
            let (mut low, high) = if self.rank == 0 { (ours, theirs) } else { (theirs, ours) };
            low.join(high).map_err(|_| "the groups do not join")?;
            (self.grouped, self.room) = (Some(low), Some(message.into_buffer()));
        }
        self.step += steps;
        Ok(())
    }
}

pub async fn measure(world: &World, keys: usize) -> Result<Figure> {
    let (rank, ranks, peer) = (world.rank(), world.size(), world.peer(1 - world.rank())?);
    let (grouped, room, counts) =
        (Some(world.buf(keys)?), Some(world.buf(keys)?), Box::new([0; BUCKET]));
    let mut kernel =
        Sort { rank, ranks, peer, step: 0, keys: vec![0; keys], grouped, room, counts, sum: 0 };
    let (figure, _) = ns_per_step(world, &mut kernel).await?;
    let counted = kernel
        .counts
        .iter()
        .zip(rank * BUCKET..)
        .map(|(&count, key)| u64::from(count) * key as u64);
    match world
        .allreduce_value(counted.sum::<u64>().wrapping_sub(kernel.sum), Reduction::SUM)
        .await?
    {
        0 => Ok(figure),
        _ => Err("the keys that were counted are not those that were drawn".into()),
    }
}
