//! Copies into memory that another core reads next, through the cache or past it.
//!
//! An ordinary store first takes its line back from the reader. That is quick within one last-level cache, but
//! between sockets it takes several times as long as a non-temporal store. Threads move, so both ways are timed now and then.
#![allow(unsafe_code)]

use std::time::{Duration, Instant};

/// Below this, the fence costs as much as is gained.
const SHORTEST: usize = 2048;
/// Of so many long copies, the first two are timed.
const CYCLE: u8 = 128;
/// The lead that either way can gain. It takes more than one timing that was interrupted to undo it.
const MOST_VOTES: i8 = 2;

#[derive(Default)]
pub(super) struct Copier {
    turn: u8,
    /// What the first copy of this cycle took, and its length.
    cached: (Duration, usize),
    /// Positive while streaming has been the faster.
    votes: i8,
}

impl Copier {
    /// Both have one length, and `to` is aligned to a cache line.
    #[inline(always)]
    pub(super) fn copy(&mut self, to: &mut [u8], from: &[u8]) {
        if from.len() < SHORTEST || !cfg!(target_arch = "x86_64") {
            to.copy_from_slice(from)
        } else {
            self.copy_long(to, from)
        }
    }

    #[inline(never)]
    fn copy_long(&mut self, to: &mut [u8], from: &[u8]) {
        match self.turn {
            0 => self.cached = (timed(|| to.copy_from_slice(from)), from.len()),
            1 => {
                let (streamed, (cached, len)) = (timed(|| stream(to, from)), self.cached);
                let wins =
                    streamed.as_nanos() * (len as u128) < cached.as_nanos() * from.len() as u128;
                self.votes =
                    (self.votes + if wins { 1 } else { -1 }).clamp(-MOST_VOTES, MOST_VOTES);
            }
            _ if self.votes > 0 => stream(to, from),
            _ => to.copy_from_slice(from),
        }
        self.turn = (self.turn + 1) % CYCLE;
    }
}

fn timed(copy: impl FnOnce()) -> Duration {
    let start = Instant::now();
    copy();
    // Ordinary stores are not over until they have left the store buffer.
    std::sync::atomic::fence(std::sync::atomic::Ordering::SeqCst);
    start.elapsed()
}

#[cfg(target_arch = "x86_64")]
fn stream(to: &mut [u8], from: &[u8]) {
    use std::arch::x86_64::{__m128i, _mm_sfence, _mm_stream_si128};

    assert_eq!(to.len(), from.len());
    let (to, to_rest) = to.split_at_mut(from.len() & !63);
    let (from, from_rest) = from.split_at(to.len());
    let (to, from) = (bytemuck::cast_slice_mut::<u8, __m128i>(to), from.as_chunks::<16>().0);
    // SAFETY: each store is to an aligned vector that is ours alone, and the fence comes before any
    // other access to them, as non-temporal stores require.
    unsafe {
        to.iter_mut().zip(from).for_each(|(to, &from)| _mm_stream_si128(to, bytemuck::cast(from)));
        _mm_sfence();
    }
    to_rest.copy_from_slice(from_rest);
}

#[cfg(not(target_arch = "x86_64"))]
fn stream(to: &mut [u8], from: &[u8]) {
    to.copy_from_slice(from);
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::{Fill, Heap};

    #[test]
    fn either_way_copies_every_byte_and_no_more() {
        let from: Vec<u8> = (0..SHORTEST + 200).map(|at| (at % 251) as u8 + 1).collect();
        let heap = Heap::new(1 << 20);
        for (votes, len) in
            [-1, 1].into_iter().flat_map(|it| (SHORTEST..SHORTEST + 130).map(move |len| (it, len)))
        {
            let (mut to, from) =
                (heap.allocate(len + 64, Fill::Zeros).unwrap(), &from[len % 7..][..len]);
            Copier { votes, turn: (len % 3) as u8, ..Copier::default() }
                .copy(&mut to.bytes_mut()[..len], from);
            assert!(to.bytes() == [from, &[0; 64]].concat());
        }
    }
}
