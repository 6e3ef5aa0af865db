//! The engine's part in [pipes](rma_core::pipe): pairing their ends, and waking one for the other.
//!
//! Ends that map the ring come here only to wait. The rest [stream](outlets) to a [stand-in](stand_in).
#![allow(unsafe_code)]

mod outlets;
mod stand_in;

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::{Cause, Error, ErrorKind, Result, Violation};
use rma_core::matching::{Pattern, Tag, world};
use rma_core::ops::OpId;
use rma_core::pipe::{MOST_CELLS, signal};
use rma_core::queue::Queue;
use rma_core::wire;

use super::op::{Op, Prize, Work};
use super::outbox::Busy;
use super::{Shape, State};
use crate::memory::{Neighbour, Raw, Ring, RingWriter};
use outlets::{Outlet, Staging};
use stand_in::StandIn;

/// From one peer to another.
const MOST_PIPES: usize = 4096;
/// Rings that have been given and not claimed. Each takes room in a socket.
const MOST_GIFTS: usize = 32;

type Checked<T = ()> = std::result::Result<T, Violation>;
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
    /// That of the message at `position`, should it be spilled.
    pub(crate) fn tag(self, position: u64) -> Tag {
        Tag {
            value: u64::from(self.number) << 32 | u64::from(position as u32),
            world: world::PIPES,
        }
    }
}

fn number_in(tag: Tag) -> u32 {
    (tag.value >> 32) as u32
}

/// What a writer starts from.
pub(crate) struct Opened {
    pub(crate) id: PipeId,
    offer: wire::Offer,
    /// Absent if it has to stream.
    pub(crate) ring: Option<(RingWriter, Arc<Neighbour>)>,
}

impl Opened {
    pub(crate) fn cells(&self) -> usize {
        self.offer.cells as usize
    }
}

/// The pipes to and from one peer.
#[derive(Default)]
pub(super) struct Pipes {
    latest: u32,
    inlets: BTreeMap<u32, Inlet>,
    /// The ring goes with its reader.
    unoffered: VecDeque<(wire::Offer, Option<Ring>)>,
    gifts: usize,
    outlets: BTreeMap<u32, Outlet>,
    /// For each name, readers that no writer has taken, or else writers that wait for one.
    offers: BTreeMap<Name, VecDeque<Opened>>,
    openers: BTreeMap<Name, Queue<OpId>>,
    staging: Staging,
    /// Stand-ins that owe their writer word of what has been freed, which goes at the next poll.
    debtors: Vec<u32>,
    /// Why no end will hear from the other again.
    obstacle: Option<Error>,
}

/// What either kind of end has.
#[derive(Default)]
struct Post {
    waiter: Option<OpId>,
    /// There has been news since the last wait.
    is_rung: bool,
    failure: Option<Error>,
}

/// It stays until both ends have gone, so that a writer always finds the reader that was there for it.
#[derive(Default)]
struct Inlet {
    post: Post,
    stand_in: Option<StandIn>,
    spill_failure: Option<Error>,
    is_offered: bool,
    /// How many messages its reader had taken, once that is dropped.
    taken: Option<u64>,
    is_ended: bool,
}

impl Pipes {
    fn take_offer(&mut self, name: Name) -> Option<Opened> {
        let first = self.offers.get_mut(&name)?.pop_front();
        self.offers.extract_if(name..=name, |_, queue| queue.is_empty()).for_each(drop);
        first
    }

    /// Takes that writer off the queue for `name`, or else the first.
    fn take_opener(&mut self, name: Name, id: Option<OpId>) -> Option<OpId> {
        let queue = self.openers.get_mut(&name)?;
        let taken = id.or(queue.front()).filter(|&id| queue.remove(id));
        self.openers.extract_if(name..=name, |_, queue| queue.is_empty()).for_each(drop);
        taken
    }

    pub(super) fn is_reading(&self, tag: Tag) -> bool {
        self.inlets.get(&number_in(tag)).is_some_and(|inlet| inlet.taken.is_none())
    }

    fn post(&mut self, id: PipeId) -> Option<&mut Post> {
        match id.side {
            Side::Reader => self.inlets.get_mut(&id.number).map(|inlet| &mut inlet.post),
            Side::Writer => self.outlets.get_mut(&id.number).map(|outlet| &mut outlet.post),
        }
    }

    /// Fails if there is nothing more that the end could wait for.
    fn check(&mut self, id: PipeId) -> Result<()> {
        let failure = self.post(id).and_then(|post| post.failure.clone());
        failure.or_else(|| self.obstacle.clone()).map_or(Ok(()), Err)
    }
}

impl State {
    fn pipes(&mut self, peer: Rank) -> &mut Pipes {
        &mut self.link(peer).pipes
    }

    fn check_can_open(&mut self, peer: Rank) -> Result<()> {
        self.reach(peer)?.check_listening(peer)
    }

    /// Makes the inlet for a reader, whose ring follows.
    pub(crate) fn open_inlet(&mut self, peer: Rank) -> Result<PipeId> {
        self.check_can_open(peer)?;
        let Pipes { latest, inlets, .. } = self.pipes(peer);
        if inlets.len() >= MOST_PIPES {
            let why = format!(
                "{MOST_PIPES} pipes from rank {peer} have a reader or await their writer's end, which is the limit"
            );
            return Err(Cause::Limit(why).into());
        }
        while {
            *latest = latest.wrapping_add(1);
            inlets.contains_key(latest)
        } {}
        inlets.insert(*latest, Inlet::default());
        Ok(PipeId { peer, number: *latest, side: Side::Reader })
    }

    /// With no ring, the reader could not be made after all.
    pub(crate) fn offer_pipe(
        &mut self,
        id: PipeId,
        name: Name,
        cells: usize,
        element: Element,
        ring: Option<Ring>,
    ) {
        let offer =
            wire::Offer { name, pipe: id.number, cells: cells as u32, element, is_given: 0 };
        match ring.filter(|_| !self.link(id.peer).is_lost()) {
            Some(ring) => self.pipes(id.peer).unoffered.push_back((offer, Some(ring))),
            None => _ = self.pipes(id.peer).inlets.remove(&id.number),
        }
        self.stir(id.peer);
    }

    #[inline]
    pub(super) fn pump_pipes(&mut self, peer: Rank) -> std::result::Result<(), Busy> {
        while let Pipes { gifts: ..MOST_GIFTS, unoffered, .. } = self.pipes(peer)
            && let Some((offer, ring)) = unoffered.pop_front()
        {
            self.send_offer(peer, offer, ring);
        }
        self.pump_streams(peer)
    }

    fn send_offer(&mut self, peer: Rank, offer: wire::Offer, ring: Option<Ring>) {
        let link = self.links.get_mut(peer).expect("the peer has a link");
        // If the system will not pass the file, a stream serves too.
        let is_given = link.neighbour.is_some()
            && ring.as_ref().is_some_and(|ring| {
                self.transports[link.transport].give(peer, offer.pipe, &ring.file).is_ok()
            });
        link.pipes.gifts += usize::from(is_given);
        let inlet =
            link.pipes.inlets.get_mut(&offer.pipe).expect("it stays until its writer has ended");
        inlet.is_offered = true;
        inlet.stand_in = ring.filter(|_| !is_given).map(|ring| StandIn::new(ring.into_stand_in()));
        let is_dropped = inlet.taken.is_some();
        self.post(peer, wire::Offer { is_given: is_given.into(), ..offer });
        if is_dropped {
            self.signal(peer, offer.pipe, signal::GONE);
        }
    }

    fn signal(&mut self, peer: Rank, pipe: u32, kind: u32) {
        self.post(peer, wire::Signal { pipe, kind, cells: 0, messages: 0 });
    }

    pub(super) fn on_offer(&mut self, peer: Rank, offer: wire::Offer) -> Checked {
        let (link, cells) =
            (self.links.get_mut(peer).expect("the peer has a link"), offer.cells as usize);
        let outlets = &mut link.pipes.outlets;
        if !(1..=MOST_CELLS).contains(&cells)
            || outlets.len() >= MOST_PIPES
                && outlets.values().filter(|it| !it.is_ended).count() >= MOST_PIPES
            || outlets.contains_key(&offer.pipe)
        {
            return Err(Violation("it offered an impossible pipe"));
        }
        let (mut outlet, mut ring) = (Outlet::default(), None);
        if offer.is_given != 0 {
            let neighbour =
                link.neighbour.clone().ok_or(Violation("it gave memory that cannot be mapped"))?;
            match self.transports[link.transport].claim(peer, offer.pipe) {
                Ok(memory) => {
                    // SAFETY: a reader gives its ring once, and a transport lets it be claimed once.
                    ring = Some((unsafe { RingWriter::claim(memory, cells) }?, neighbour))
                }
                Err(error) => outlet.post.failure = Some(error),
            }
            self.signal(peer, offer.pipe, signal::CLAIMED);
        }
        if outlet.post.failure.is_some() {
            self.signal(peer, offer.pipe, signal::FAILED);
        }
        self.pipes(peer).outlets.insert(offer.pipe, outlet);
        let id = PipeId { peer, number: offer.pipe, side: Side::Writer };
        self.find_writer(Opened { id, offer, ring }, false);
        Ok(())
    }

    pub(crate) fn start_pipe_writer(&mut self, peer: Rank, name: Name, element: Element) -> OpId {
        let op = Op::new(Work::OpenPipe { name, element }, Some(peer), None);
        if let Err(error) = self.check_can_open(peer) {
            return self.fail(op, error);
        }
        let id = self.ops.insert(op);
        self.pipes(peer).openers.entry(name).or_default().push_back(id);
        if let Some(opened) = self.pipes(peer).take_offer(name) {
            self.find_writer(opened, true);
        }
        id
    }

    /// Gives a reader to the first writer that suits it. One that `is_oldest` has had its turn.
    fn find_writer(&mut self, opened: Opened, is_oldest: bool) {
        let (peer, wire::Offer { name, element: theirs, .. }) = (opened.id.peer, opened.offer);
        while let Some(id) = self.pipes(peer).take_opener(name, None) {
            let Work::OpenPipe { element: ours, .. } = self.ops[id].work else {
                unreachable!("only these wait here")
            };
            if theirs.fits(ours) {
                return self.award(id, Prize::Pipe(opened.into()));
            }
            self.complete(id, Err(Cause::ElementMismatch { rank: peer, theirs, ours }.into()));
        }
        if !self.link(peer).is_lost() {
            let offers = self.pipes(peer).offers.entry(name).or_default();
            offers.insert(if is_oldest { 0 } else { offers.len() }, opened);
        }
    }

    pub(super) fn give_back_pipe(&mut self, opened: Opened) {
        self.find_writer(opened, true);
    }

    pub(super) fn on_signal(&mut self, peer: Rank, signal: wire::Signal) -> Checked {
        let wire::Signal { pipe: number, kind, cells, messages } = signal;
        let [reader, writer] =
            [Side::Reader, Side::Writer].map(|side| PipeId { peer, number, side });
        match kind {
            signal::CLAIMED => {
                let gifts = &mut self.pipes(peer).gifts;
                *gifts = gifts
                    .checked_sub(1)
                    .ok_or(Violation("it claimed a ring that it was not given"))?;
                self.stir(peer);
            }
            signal::WAKE_READER => self.ring(reader),
            signal::WAKE_WRITER => self.ring(writer),
            signal::FREED => self.on_freed(writer, cells, messages),
            signal::ENDED => {
                self.pipes(peer)
                    .outlets
                    .get_mut(&number)
                    .into_iter()
                    .for_each(|it| it.has_arrived = true);
                self.ring(writer);
            }
            signal::GONE => {
                // The ring no longer counts against its reader's heap, so it must not wait here for a writer.
                let offers = self.pipes(peer).offers.values_mut().flatten();
                offers.filter(|it| it.id.number == number).for_each(|it| it.ring = None);
                self.pipes(peer)
                    .outlets
                    .get_mut(&number)
                    .into_iter()
                    .for_each(|it| it.taken = Some(messages));
                self.fail_end(writer, Cause::BrokenPipe { rank: peer }.into())
            }
            signal::FAILED => {
                let error: Error = Cause::PeerLimit { rank: peer }.into();
                self.fail_waiters(Some(peer), &error, |tag| {
                    (tag.world, number_in(tag)) == (world::PIPES, number)
                });
                let Some(inlet) = self.pipes(peer).inlets.get_mut(&number) else { return Ok(()) };
                inlet.spill_failure = Some(error.clone());
                // This overtakes a stream, whose earlier messages are still to be read.
                if inlet.stand_in.is_none() {
                    self.fail_end(reader, error);
                }
            }
            _ => return Err(Violation("it sent a signal of an unknown kind")),
        }
        Ok(())
    }

    /// Sends the message at `position` of a pipe as an ordinary one.
    pub(crate) fn spill(&mut self, id: PipeId, position: u64, bytes: Raw) -> Result<()> {
        self.check_pipe(id).and_then(|()| self.check_can_send(id.peer, id.tag(position)))?;
        self.pipes(id.peer).outlets.get_mut(&id.number).into_iter().for_each(|it| it.spills += 1);
        let send = self.send_internal(id.peer, id.tag(position), bytes);
        self.abandon(send);
        Ok(())
    }

    pub(super) fn on_spill_ended(&mut self, peer: Rank, tag: Tag, result: Result<()>) {
        let id = PipeId { peer, number: number_in(tag), side: Side::Writer };
        if let Some(outlet) = self.pipes(peer).outlets.get_mut(&id.number) {
            let error = result.err().map(|error| match error.kind() {
                ErrorKind::PeerLost => error,
                _ => Cause::BrokenPipe { rank: peer }.into(),
            });
            outlet.spills -= 1;
            outlet.refused_spill = outlet.refused_spill.take().or(error);
            self.ring(id);
        }
    }

    /// Receives the message that has been spilled at `position`.
    pub(crate) fn start_spill_receive(&mut self, id: PipeId, position: u64) -> OpId {
        let pattern = Pattern::new(id.tag(position), Some(id.peer));
        let receive = self.start_receive(pattern, Element::of::<u8>(), Shape::Any, None);
        if let Some(error) =
            self.pipes(id.peer).inlets.get(&id.number).and_then(|it| it.spill_failure.clone())
        {
            self.fail_waiters(Some(id.peer), &error, |tag| tag == pattern.tag);
        }
        receive
    }

    /// A spilled message could not be sent, so its reader must not wait for it.
    pub(super) fn on_spill_failed(&mut self, peer: Rank, tag: Tag, error: Error) {
        self.signal(peer, number_in(tag), signal::FAILED);
        self.fail_end(PipeId { peer, number: number_in(tag), side: Side::Writer }, error);
    }

    fn fail_end(&mut self, id: PipeId, error: Error) {
        if let Some(post) = self.pipes(id.peer).post(id) {
            post.failure.get_or_insert(error);
            self.ring(id);
        }
    }

    /// Has one of our ends look again.
    fn ring(&mut self, id: PipeId) {
        let Some(post) = self.pipes(id.peer).post(id) else { return };
        match post.waiter.take() {
            Some(waiter) => self.complete(waiter, Ok(())),
            None => post.is_rung = true,
        }
    }

    /// Tells the end opposite to `id`, whose bell was armed. A message may outlive its pipe, and its link.
    pub(crate) fn wake_other_end(&mut self, id: PipeId) {
        let Some(link) = self.links.get_mut(id.peer) else { return };
        match (id.side, link.pipes.inlets.get(&id.number)) {
            (Side::Writer, _) => self.signal(id.peer, id.number, signal::WAKE_READER),
            (_, Some(Inlet { stand_in: Some(_), .. })) => self.review_debt(id.peer, id.number),
            (_, Some(Inlet { is_ended: false, .. })) => {
                self.signal(id.peer, id.number, signal::WAKE_WRITER)
            }
            _ => {}
        }
    }

    /// Fails if there is nothing more that an end could wait for.
    pub(crate) fn check_pipe(&mut self, id: PipeId) -> Result<()> {
        self.pipes(id.peer).check(id)
    }

    /// Waits for news since the last such wait. Whoever calls this has made sure that some will come.
    pub(crate) fn start_pipe_wait(&mut self, id: PipeId) -> OpId {
        let op = self.ops.insert(Op::new(Work::Pipe(id), Some(id.peer), None));
        match self.pipes(id.peer).post(id) {
            Some(post @ Post { is_rung: false, .. }) => post.waiter = Some(op),
            post => {
                post.into_iter().for_each(|post| post.is_rung = false);
                self.complete(op, Ok(()));
            }
        }
        op
    }

    pub(super) fn cancel_pipe_wait(&mut self, op: OpId) {
        let peer = self.ops[op].peer.expect("it has a peer");
        match self.ops[op].work {
            Work::Pipe(id) => {
                self.pipes(peer).post(id).into_iter().for_each(|post| post.waiter = None)
            }
            Work::OpenPipe { name, .. } => _ = self.pipes(peer).take_opener(name, Some(op)),
            _ => unreachable!("only these wait for a pipe"),
        }
        self.complete(op, Ok(()));
    }

    pub(crate) fn drop_inlet(&mut self, PipeId { peer, number, .. }: PipeId, taken: u64) {
        let inlets = &mut self.pipes(peer).inlets;
        let Some(inlet) = inlets.get_mut(&number) else { return };
        (inlet.taken, inlet.stand_in) = (Some(taken), None);
        if inlet.is_ended {
            inlets.remove(&number);
        } else if inlet.is_offered {
            self.post(
                peer,
                wire::Signal { pipe: number, kind: signal::GONE, cells: 0, messages: taken as u32 },
            );
        } else {
            let unoffered = self.pipes(peer).unoffered.iter_mut();
            unoffered.filter(|(offer, _)| offer.pipe == number).for_each(|(_, ring)| *ring = None);
        }
        self.review_messages_of(peer);
    }

    /// Either side is closing. What has been written still goes, and what has come can still be read.
    pub(super) fn stop_pipes(&mut self, peer: Rank, error: &Error) {
        let Pipes { obstacle, inlets, outlets, openers, .. } = self.pipes(peer);
        obstacle.get_or_insert_with(|| error.clone());
        let posts = inlets
            .values_mut()
            .map(|it| &mut it.post)
            .chain(outlets.values_mut().map(|it| &mut it.post));
        let waiters: Vec<OpId> = posts.filter_map(|post| post.waiter.take()).collect();
        for id in std::mem::take(openers).into_values().flat_map(|mut queue| queue.take_all()) {
            self.complete(id, Err(error.clone()));
        }
        waiters.into_iter().for_each(|id| self.complete(id, Ok(())));
    }

    pub(super) fn lose_pipes(&mut self, peer: Rank, error: &Error) {
        self.stop_pipes(peer, error);
        let pipes = self.pipes(peer);
        (pipes.unoffered, pipes.offers, pipes.staging, pipes.debtors) = Default::default();
        pipes.inlets.retain(|_, inlet| {
            (inlet.stand_in, inlet.is_ended) = (None, true);
            inlet.taken.is_none()
        });
    }
}
