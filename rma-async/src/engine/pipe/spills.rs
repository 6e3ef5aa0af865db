//! A message that finds no room in the ring is *spilled*: it goes as an ordinary message, and the ring
//! holds only its place.

use rma_core::element::Element;
use rma_core::error::{Cause, Error, ErrorKind, Result};
use rma_core::matching::Pattern;
use rma_core::ops::OpId;
use rma_core::pipe::signal;

use super::outlets::Outlet;
use super::{PipeId, PipeRequest, Pipes};
use crate::engine::base::is_local;
use crate::engine::message::Accepts;
use crate::memory::Raw;

impl Pipes<'_> {
    pub(crate) fn spill(&mut self, id: PipeId, position: u64, bytes: Raw) -> Result<()> {
        self.check(id)?;
        self.messages().check_can_send(id.peer, id.tag(position))?;
        self.outlet(id).spills += 1;
        let spill = self.start(PipeRequest::Spill(id), id.peer);
        self.base.abandon(spill);
        let send = self.messages().send_internal(id.peer, id.tag(position), bytes);
        self.base.adopt(spill, send);
        Ok(())
    }

    pub(super) fn on_spill_ended(&mut self, id: PipeId, result: Result<()>) {
        let Some(link) = self.base.links.find(id.peer) else { return };
        // The reader cannot know of a failure on this side, and must not wait for the message.
        if let Some(error) = result.clone().err().filter(is_local) {
            self.signal(id.peer, id.number, signal::FAILED);
            self.fail_end(id, error);
        }
        if let Some(outlet) = self.own.peers[link].outlets.get_mut(&id.number) {
            let broken = |error: Error| {
                if error.kind() == ErrorKind::PeerLost {
                    error
                } else {
                    Cause::BrokenPipe { rank: id.peer }.into()
                }
            };
            outlet.spills = outlet.spills.saturating_sub(1);
            outlet.refused_spill = outlet.refused_spill.take().or(result.err().map(broken));
            self.ring(id);
        }
    }

    /// Returns true once every spilled message is in the reader's memory, and fails if one never will be.
    pub(crate) fn check_spills(&mut self, id: PipeId) -> Result<bool> {
        let Outlet { spills, refused_spill, .. } = self.outlet(id);
        refused_spill.clone().map_or(Ok(*spills == 0), Err)
    }

    pub(crate) fn start_spill_receive(&mut self, id: PipeId, position: u64) -> OpId {
        let pattern = Pattern::new(id.tag(position), Some(id.peer));
        let receive =
            self.messages().start_receive(pattern, Element::of::<u8>(), Accepts::Any, None);
        if let Some(error) =
            self.peer(id.peer).inlets.get(&id.number).and_then(|it| it.spill_failure.clone())
        {
            self.messages().fail_waiters(Some(id.peer), &error, |tag| tag == pattern.tag);
        }
        receive
    }

    /// The writer could not map the ring, or could not send a spilled message.
    pub(super) fn on_writer_failed(&mut self, id: PipeId) {
        let error = Error::from(Cause::PeerLimit { rank: id.peer });
        self.messages().fail_waiters(Some(id.peer), &error, |tag| id.has_tag(tag));
        let Some(inlet) = self.peer(id.peer).inlets.get_mut(&id.number) else { return };
        inlet.spill_failure = Some(error.clone());
        // The signal overtakes a stream, whose earlier messages are still to be read.
        if inlet.stand_in.is_none() {
            self.fail_end(id, error);
        }
    }
}
