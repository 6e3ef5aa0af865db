//! Lets the frames of epochs that follow each other quickly share a system call.
//!
//! A round of post, complete and the answer to that is three frames each way, and a rank that is behind
//! has two to send in a row. So in a [rally](rma_core::rally) they wait for the next thread that has
//! nothing to take, or for any other frame, and go as one.

use std::time::Instant;

use rma_core::Rank;
use rma_core::error::Violation;
use rma_core::wire::{self, Body, Frame, Header, MAX_HEAD};

use super::State;
use super::link::Status;
use super::lock::Kick;
use super::outbox::{Outbox, try_transmit};

const MOST_BYTES: usize = 2048;

impl State {
    /// Sends a frame of an epoch, in a bundle if it `may_wait` and can. Tells whether it did.
    #[inline(always)]
    pub(super) fn try_send_for_epoch(
        &mut self,
        peer: Rank,
        frame: Frame,
        body: &[u8],
        may_wait: bool,
    ) -> bool {
        may_wait && self.try_bundle(peer, frame, body)
            || try_transmit(&mut self.links, &mut self.transports, peer, frame, body)
    }

    /// Adds a frame to the bundle for `peer`, if such frames have long been followed by a prompt poll. Tells whether it did.
    #[inline(never)]
    pub(super) fn try_bundle(&mut self, peer: Rank, frame: Frame, body: &[u8]) -> bool {
        let may_wait = self.may_hold_answers() && self.moves_in_software();
        let Some(link) = self.links.get_mut(peer).filter(|_| may_wait) else { return false };
        let Outbox { control, bundle, .. } = &mut link.outbox;
        let fits = bundle.len() + MAX_HEAD + body.len() <= MOST_BYTES;
        if !(matches!(link.status, Status::Open) && control.is_empty() && fits) {
            return false;
        }
        let (is_first, is_on) = link.epoch_rally.on_serve_more(Instant::now());
        self.bundled.extend(is_first.then_some(peer));
        if is_on {
            frame.append_to_bundle(body, bundle);
            self.kick(Kick::IfAsleep);
        }
        is_on
    }

    #[inline(always)]
    pub(crate) fn send_bundles(&mut self) {
        if !self.bundled.is_empty() {
            self.send_bundles_now();
        }
    }

    #[inline(never)]
    fn send_bundles_now(&mut self) {
        let now = Instant::now();
        self.bundled.retain(|&peer| {
            // Once this rank is down, its links are lost and there is no transport.
            let Some(link) = self.links.get_mut(peer).filter(|link| !link.is_lost()) else {
                return false;
            };
            let via = &mut *self.transports[link.transport];
            let is_busy = link.outbox.send_bundle(via, peer).is_err();
            if !is_busy {
                link.epoch_rally.on_return(now);
            }
            is_busy
        });
    }

    pub(super) fn on_bundle(&mut self, peer: Rank, mut frames: &[u8]) -> Result<(), Violation> {
        while !frames.is_empty() && matches!(self.link(peer).status, Status::Open) {
            let (kind, frame);
            (kind, frame, frames) = Header::split_bundle(frames)?;
            if ![wire::Post::KIND, wire::Rider::KIND, wire::Unpacked::KIND].contains(&kind) {
                return Err(Violation("it bundled a frame that goes alone"));
            }
            self.dispatch(peer, kind, frame)?;
        }
        Ok(())
    }
}
