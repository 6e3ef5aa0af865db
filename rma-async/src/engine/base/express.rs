//! The express path: a thread that waits for one particular frame polls for it, and skips the dispatch.
//!
//! Receives, notifications, collectives and the waits of an epoch all use this loop. Any
//! other event ends the spin, and goes to the driver as an [`Upcall`].

use std::mem::ManuallyDrop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use rma_core::Rank;
use rma_core::ops::OpId;
use rma_core::transport::{Event, Landing};
use rma_core::wire::Body;

use super::Base;
use super::link::Links;
use super::upcall::Upcall;

/// A budget of polls, which ends early if another thread wants the engine's lock.
pub(crate) struct Spin<'a> {
    pub(crate) polls: usize,
    pub(crate) contenders: &'a AtomicU32,
}

impl Spin<'_> {
    #[inline(always)]
    pub(crate) fn is_contended(&self) -> bool {
        self.contenders.load(Relaxed) != 0
    }
}

impl Base {
    /// Polls for a frame and gives what `take` makes of it. The frame counts as handled only if that is `Some`.
    /// The transport may use `landing` only if this `lands`.
    #[inline(always)]
    pub(crate) fn await_frame<R>(
        &mut self,
        spin: &mut Spin<'_>,
        landing: &mut Landing<'_>,
        lands: bool,
        take: impl FnOnce(&mut Links, Rank, &mut [u8], &mut Landing<'_>) -> Option<R>,
    ) -> Option<R> {
        let (peer, len) = loop {
            spin.polls = spin.polls.checked_sub(1)?;
            // Without `ManuallyDrop` each poll would call the drop code of `Event`, which only strays need.
            let mut event = ManuallyDrop::new(
                self.links.routes.poll(&mut self.frame, lands.then_some(landing)),
            );
            match *event {
                Some(Event::Frame { peer, len }) => break (peer, len),
                Some(_) => {
                    self.upcall(Upcall::Stray(event.take()?));
                    return None;
                }
                None if spin.is_contended() => return None,
                None => std::hint::spin_loop(),
            }
        };
        let taken = take(&mut self.links, peer, &mut self.frame[..len], landing);
        if taken.is_none() {
            self.upcall(Upcall::Stray(Event::Frame { peer, len }));
        } else if peer >= self.size {
            self.link(peer).counts.on_received(len);
        }
        taken
    }

    /// Polls for a frame without payload from a rank of the job, which must be next in sequence and `is_expected`.
    #[inline(always)]
    pub(crate) fn expect_frame<F: Body>(
        &mut self,
        spin: &mut Spin<'_>,
        is_expected: impl FnOnce(&F) -> bool,
    ) -> Option<(Rank, F)> {
        let is_expected = |body: &F, payload: &[u8]| payload.is_empty() && is_expected(body);
        self.expect_frame_with(spin, is_expected).map(|(peer, body, _)| (peer, body))
    }

    /// As `expect_frame`, for a frame with any payload. Also gives the length of that, which stays in `frame`.
    #[inline(always)]
    pub(crate) fn expect_frame_with<F: Body>(
        &mut self,
        spin: &mut Spin<'_>,
        is_expected: impl FnOnce(&F, &[u8]) -> bool,
    ) -> Option<(Rank, F, usize)> {
        let size = self.size;
        self.await_frame(
            spin,
            &mut Landing::default(),
            false,
            #[inline(always)]
            |links, peer, frame, _| {
                let link = links.get_mut(peer).filter(|link| peer < size && link.is_open())?;
                let (body, payload) = F::from_frame(link.order.next_if_none_early()?, frame)?;
                is_expected(&body, payload).then_some(())?;
                link.order.advance();
                Some((peer, body, payload.len()))
            },
        )
    }

    /// Whether the express path may end `id` without completing it: its future has left no waker, and no span is open.
    #[inline(always)]
    pub(crate) fn is_express(&mut self, id: OpId) -> bool {
        self.ops.unparked(id).is_some_and(|op| op.span.is_none())
    }
}
