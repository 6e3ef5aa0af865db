//! The engine's part in [pipes](rma_core::pipe): [pairing](pairing) their ends, and waking one end for the other.
//!
//! Ends that map the ring come here only to wait. Any other writer [streams](outlets) its messages to a
//! [stand-in](stand_in), which writes the ring in the reader's process.

mod outlets;
mod pairing;
mod spills;
mod stand_in;

use std::collections::BTreeMap;
use std::mem::take;

use rma_core::element::Element;
use rma_core::error::{Checked, Error, Result, Violation};
use rma_core::matching::{Tag, world};
use rma_core::ops::OpId;
use rma_core::pipe::signal;
use rma_core::{Rank, wire};
use slab::Slab;

use outlets::{Outlet, Staging};
pub(crate) use pairing::Opened;
use pairing::Pairing;
use stand_in::StandIn;

use crate::engine::base::{
    Base, Handler, LinkId, Op, OperationKind, Part, Pending, PerLink, Service,
};
use crate::engine::group::GroupState;
use crate::engine::message::{MessageState, Messages, pipe_of};
use crate::engine::region::RegionState;
use crate::engine::rma::RmaState;

#[derive(Default)]
pub(crate) struct PipeState {
    requests: Slab<PipeRequest>,
    peers: PerLink<PipePeer>,
}

enum PipeRequest {
    /// A writer waits for a reader with this name.
    Open { name: Name, element: Element, opened: Option<Box<Opened>> },
    /// One end waits for the other.
    Wait(PipeId),
    /// A message that has found no room in the ring goes as an ordinary send.
    Spill(PipeId),
}

type Name = [u64; 2];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Reader,
    Writer,
}

/// One of our ends. The reader has numbered the pipe.
#[derive(Clone, Copy)]
pub(crate) struct PipeId {
    pub(crate) peer: Rank,
    pub(crate) number: u32,
    pub(crate) side: Side,
}

impl PipeId {
    /// The tag of the message at `position`, should it be spilled.
    fn tag(self, position: u64) -> Tag {
        Tag {
            value: u64::from(self.number) << 32 | u64::from(position as u32),
            world: world::PIPES,
        }
    }

    fn has_tag(self, tag: Tag) -> bool {
        (tag.world, pipe_of(tag)) == (world::PIPES, self.number)
    }
}

/// The pipes to and from one peer.
#[derive(Default)]
struct PipePeer {
    latest: u32,
    inlets: BTreeMap<u32, Inlet>,
    outlets: BTreeMap<u32, Outlet>,
    pairing: Pairing,
    staging: Staging,
    /// The stand-ins that tell their writer at the next poll what has been freed.
    debtors: Vec<u32>,
    /// Why no end will hear from the other again.
    obstacle: Option<Error>,
}

/// What both kinds of end have.
#[derive(Default)]
struct Bell {
    waiter: Option<OpId>,
    /// There has been news since the last wait.
    is_rung: bool,
    failure: Option<Error>,
}

/// The reading end. It stays until both ends have gone, so that a writer always finds the reader that was there for it.
#[derive(Default)]
struct Inlet {
    bell: Bell,
    stand_in: Option<StandIn>,
    spill_failure: Option<Error>,
    is_offered: bool,
    is_dropped: bool,
    is_ended: bool,
}

pub(crate) struct Pipes<'a> {
    pub(crate) base: &'a mut Base,
    pub(crate) regions: &'a mut RegionState,
    pub(crate) rma: &'a mut RmaState,
    pub(crate) groups: &'a mut GroupState,
    pub(crate) messages: &'a mut MessageState,
    pub(crate) own: &'a mut PipeState,
}

impl PipeState {
    pub(crate) fn forget(&mut self, link: LinkId) {
        self.peers.take(link);
    }
}

impl Pipes<'_> {
    fn messages(&mut self) -> Messages<'_> {
        Messages {
            base: self.base,
            regions: self.regions,
            rma: self.rma,
            groups: self.groups,
            own: self.messages,
        }
    }

    #[inline]
    fn peer(&mut self, peer: Rank) -> &mut PipePeer {
        &mut self.own.peers[self.base.id(peer)]
    }

    fn request(&mut self, id: OpId) -> &mut PipeRequest {
        &mut self.own.requests[self.base.key(id)]
    }

    fn start(&mut self, request: PipeRequest, peer: Rank) -> OpId {
        self.base.ops.insert(Op::new(
            Service::Pipe,
            self.own.requests.insert(request),
            OperationKind::Pipe,
            Some(peer),
        ))
    }

    fn bell(&mut self, id: PipeId) -> Option<&mut Bell> {
        let this = self.peer(id.peer);
        match id.side {
            Side::Reader => this.inlets.get_mut(&id.number).map(|inlet| &mut inlet.bell),
            Side::Writer => this.outlets.get_mut(&id.number).map(|outlet| &mut outlet.bell),
        }
    }

    fn signal(&mut self, peer: Rank, pipe: u32, kind: u32) {
        self.base.post(peer, wire::Signal { pipe, kind, cells: 0, messages: 0 });
    }

    /// Has one of our ends check again.
    fn ring(&mut self, id: PipeId) {
        let Some(bell) = self.bell(id) else { return };
        match bell.waiter.take() {
            Some(waiter) => self.base.complete(waiter, Ok(())),
            None => bell.is_rung = true,
        }
    }

    fn fail_end(&mut self, id: PipeId, error: Error) {
        self.bell(id).map(|bell| bell.failure.get_or_insert(error));
        self.ring(id);
    }

    /// Fails if there is nothing more that an end could wait for.
    pub(crate) fn check(&mut self, id: PipeId) -> Result<()> {
        let failure = self.bell(id).and_then(|bell| bell.failure.clone());
        failure.or_else(|| self.peer(id.peer).obstacle.clone()).map_or(Ok(()), Err)
    }

    /// Waits for news since the last such wait. The caller has made sure that some will come.
    pub(crate) fn start_wait(&mut self, id: PipeId) -> OpId {
        let op = self.start(PipeRequest::Wait(id), id.peer);
        match self.bell(id).and_then(|bell| (!take(&mut bell.is_rung)).then_some(bell)) {
            Some(bell) => bell.waiter = Some(op),
            None => self.base.complete(op, Ok(())),
        }
        op
    }

    /// Wakes the end opposite to `id`, whose doorbell was armed. A message may outlive its pipe and its link.
    pub(crate) fn wake_other_end(&mut self, id: PipeId) {
        let Some(link) = self.base.links.find(id.peer) else { return };
        match (id.side, self.own.peers[link].inlets.get(&id.number)) {
            (Side::Writer, _) => self.signal(id.peer, id.number, signal::WAKE_READER),
            (_, Some(Inlet { stand_in: Some(_), .. })) => self.review_debt(id.peer, id.number),
            (_, Some(Inlet { is_ended: false, .. })) => {
                self.signal(id.peer, id.number, signal::WAKE_WRITER)
            }
            _ => {}
        }
    }

    pub(crate) fn on_signal(
        &mut self,
        peer: Rank,
        wire::Signal { pipe: number, kind, cells, messages }: wire::Signal,
    ) -> Checked {
        let [reader, writer] =
            [Side::Reader, Side::Writer].map(|side| PipeId { peer, number, side });
        match kind {
            signal::CLAIMED => self.on_claimed(peer)?,
            signal::WAKE_READER => self.ring(reader),
            signal::WAKE_WRITER => self.ring(writer),
            signal::FREED => self.on_freed(writer, cells, messages),
            signal::ENDED => self.on_stream_arrived(writer),
            signal::GONE => self.on_reader_gone(writer, messages),
            signal::FAILED => self.on_writer_failed(reader),
            _ => return Err(Violation("it sent a signal of an unknown kind")),
        }
        Ok(())
    }

    /// Either side is closing. What has been written still goes, and what has come can still be read.
    pub(crate) fn stop(&mut self, peer: Rank, error: &Error) {
        let PipePeer { obstacle, inlets, outlets, .. } = &mut self.own.peers[self.base.id(peer)];
        obstacle.get_or_insert_with(|| error.clone());
        let bells = inlets
            .values_mut()
            .map(|it| &mut it.bell)
            .chain(outlets.values_mut().map(|it| &mut it.bell));
        bells.filter_map(|bell| bell.waiter.take()).for_each(|id| self.base.complete(id, Ok(())));
        self.fail_openers(peer, error);
    }

    pub(crate) fn on_lost(&mut self, peer: Rank, error: &Error) {
        self.stop(peer, error);
        let this = self.peer(peer);
        (this.pairing, this.staging, this.debtors) = Default::default();
        this.inlets.retain(|_, inlet| {
            (inlet.stand_in, inlet.is_ended) = (None, true);
            !inlet.is_dropped
        });
    }
}

impl Handler for Pipes<'_> {
    fn cancel(&mut self, id: OpId) {
        match *self.request(id) {
            PipeRequest::Wait(end) => {
                self.bell(end).into_iter().for_each(|bell| bell.waiter = None)
            }
            PipeRequest::Open { name, .. } => {
                _ = self.peer(self.base.peer_of(id)).pairing.take_opener(name, Some(id))
            }
            PipeRequest::Spill(_) => return,
        }
        self.base.complete(id, Ok(()));
    }

    fn fail(&mut self, id: OpId, error: Error) {
        self.base.complete(id, Err(error));
    }

    fn on_part(&mut self, id: OpId, part: &mut Part) {
        if let PipeRequest::Spill(end) = *self.request(id) {
            self.base.complete(id, Ok(()));
            self.on_spill_ended(end, part.result.clone());
        }
    }

    fn release(&mut self, key: usize) {
        if let PipeRequest::Open { opened: Some(opened), .. } = self.own.requests.remove(key) {
            self.find_writer(*opened, true);
        }
    }

    fn inspect(&mut self, id: OpId, _pending: &mut Pending) -> Option<&'static str> {
        Some(match self.request(id) {
            PipeRequest::Open { .. } => "the peer to open the reading end",
            PipeRequest::Wait(PipeId { side: Side::Reader, .. }) => "the peer to write",
            PipeRequest::Wait(_) => "the peer to read, and drop what it has read",
            PipeRequest::Spill(_) => "the peer to receive it",
        })
    }
}
