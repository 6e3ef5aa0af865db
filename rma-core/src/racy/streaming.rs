//! Copies into memory that another core has cached, through our own cache or past it.
//!
//! An ordinary store first takes its line back from that core. That is quick within one last-level cache, but
//! between two it takes several times as long as a non-temporal store. Threads move, so both ways are timed now and then.

use std::sync::atomic::{Ordering::SeqCst, fence};
use std::time::{Duration, Instant};

use super::copy;

/// Below this, the fence costs as much as is gained.
const SHORTEST: usize = 2048;
/// Of every 256 long copies, the first so many go one way and the next so many the other. Only the last
/// of each is timed, since the others find the caches as the other way has left them.
const TRIAL: u8 = 3;
/// The lead that either way can gain. It takes more than one timing that was interrupted to undo it.
const MOST_VOTES: i8 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Stores {
    #[default]
    Cached,
    Streamed,
}

impl Stores {
    /// # Safety
    ///
    /// As for [`copy`].
    #[inline(always)]
    pub unsafe fn copy(self, from: *const u8, to: *mut u8, len: usize) {
        // SAFETY: the caller's promise is passed on.
        unsafe {
            match self {
                #[cfg(target_arch = "x86_64")]
                Self::Streamed => stream(from, to, len),
                _ => copy(from, to, len),
            }
        }
    }

    /// As `copy_from_slice`.
    #[inline(always)]
    pub fn copy_slice(self, to: &mut [u8], from: &[u8]) {
        assert_eq!(to.len(), from.len());
        // SAFETY: two slices of that length, of which `to` is ours to write.
        unsafe { self.copy(from.as_ptr(), to.as_mut_ptr(), to.len()) }
    }
}

/// Chooses the stores for a series of like copies.
#[derive(Clone, Copy, Default)]
pub struct Copier {
    turn: u8,
    /// What the timed copy through the cache took, and its length.
    cached: (Duration, usize),
    /// Positive while streaming has been the faster.
    votes: i8,
}

impl Copier {
    /// `copy` copies `len` bytes with the stores that it is given.
    #[inline(always)]
    pub fn run<R>(&mut self, len: usize, copy: impl FnOnce(Stores) -> R) -> R {
        if len < SHORTEST || !cfg!(target_arch = "x86_64") {
            copy(Stores::Cached)
        } else {
            self.run_long(len, copy)
        }
    }

    #[inline(never)]
    fn run_long<R>(&mut self, len: usize, copy: impl FnOnce(Stores) -> R) -> R {
        let turn = self.turn;
        self.turn = turn.wrapping_add(1);
        let is_trial = turn < 2 * TRIAL;
        let streams = if is_trial { turn >= TRIAL } else { self.votes > 0 };
        let stores = if streams { Stores::Streamed } else { Stores::Cached };
        if !is_trial || turn % TRIAL < TRIAL - 1 {
            return copy(stores);
        }
        let start = Instant::now();
        let result = copy(stores);
        // Ordinary stores are not over until they have left the store buffer.
        fence(SeqCst);
        match stores {
            Stores::Cached => self.cached = (start.elapsed(), len),
            Stores::Streamed => self.vote(start.elapsed(), len),
        }
        result
    }

    /// Whoever reads streamed bytes finds them in no cache, so streaming must win by a fifth.
    fn vote(&mut self, streamed: Duration, len: usize) {
        let (cached, cached_len) = self.cached;
        let wins =
            5 * streamed.as_nanos() * (cached_len as u128) < 4 * cached.as_nanos() * len as u128;
        self.votes = (self.votes + if wins { 1 } else { -1 }).clamp(-MOST_VOTES, MOST_VOTES);
    }
}

/// # Safety
///
/// As for [`copy`].
#[cfg(target_arch = "x86_64")]
unsafe fn stream(from: *const u8, to: *mut u8, len: usize) {
    let head = (to.addr().wrapping_neg() % 64).min(len);
    let tail = head + (len - head) / 64 * 64;
    // SAFETY: the three parts make up the caller's ranges (R1). The second is whole lines of `to`, and
    // its fence orders the non-temporal stores as ordinary ones would be (R3).
    unsafe {
        copy(from, to, head);
        if tail > head {
            std::arch::asm!(
                "2:",
                "movdqu {a}, [{from} + {at}]",
                "movdqu {b}, [{from} + {at} + 16]",
                "movdqu {c}, [{from} + {at} + 32]",
                "movdqu {d}, [{from} + {at} + 48]",
                "movntdq [{to} + {at}], {a}",
                "movntdq [{to} + {at} + 16], {b}",
                "movntdq [{to} + {at} + 32], {c}",
                "movntdq [{to} + {at} + 48], {d}",
                "add {at}, 64",
                "cmp {at}, {tail}",
                "jb 2b",
                "sfence",
                from = in(reg) from, to = in(reg) to, tail = in(reg) tail, at = inout(reg) head => _,
                a = out(xmm_reg) _, b = out(xmm_reg) _, c = out(xmm_reg) _, d = out(xmm_reg) _,
                options(nostack),
            );
        }
        copy(from.add(tail), to.add(tail), len - tail);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn streaming_copies_every_byte_and_no_more_at_any_alignment() {
        let from: Vec<u8> = (0..300).map(|at| (at % 251) as u8 + 1).collect();
        for (offset, len) in (0..64).flat_map(|offset| (0..200).map(move |len| (offset, len))) {
            let (mut to, from) = (vec![0; offset + len + 64], &from[len % 7..][..len]);
            Stores::Streamed.copy_slice(&mut to[offset..][..len], from);
            assert!(to == [&[0; 64][..offset], from, &[0; 64]].concat());
        }
    }

    #[test]
    fn streaming_is_chosen_only_while_it_wins_clearly() {
        let mut copier = Copier { cached: (Duration::from_micros(100), 4096), ..Copier::default() };
        let leads = [(85, 4096), (70, 4096), (150, 8192), (70, 4096), (500, 4096), (90, 4096)].map(
            |(micros, len)| {
                copier.vote(Duration::from_micros(micros), len);
                copier.votes
            },
        );
        assert_eq!(leads, [-1, 0, 1, 2, 1, 0]);
    }
}
