//! Opens and drops the reading end of a pipe, and pairs it with a writer of the same name.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, VecDeque};
use std::mem::take;
use std::sync::Arc;

use rma_core::element::Element;
use rma_core::error::{Cause, Checked, Error, Result, Violation};
use rma_core::ops::OpId;
use rma_core::pipe::{MOST_CELLS, signal};
use rma_core::queue::Queue;
use rma_core::{Rank, wire};

use super::outlets::Outlet;
use super::stand_in::StandIn;
use super::{Inlet, Name, PipeId, PipePeer, PipeRequest, Pipes, Side};
use crate::engine::base::LinkId;
use crate::memory::{Neighbour, Ring, RingWriter};

/// The most pipes from one peer to another.
const MOST_PIPES: usize = 4096;
/// The most rings that have been given and not claimed. Each takes room in a socket.
const MOST_GIFTS: usize = 32;

/// The result of opening a writer.
pub(crate) struct Opened {
    pub(crate) id: PipeId,
    offer: wire::Offer,
    /// Absent if the writer has to stream.
    pub(crate) ring: Option<(RingWriter, Arc<Neighbour>)>,
}

impl Opened {
    pub(crate) fn cells(&self) -> usize {
        self.offer.cells as usize
    }
}

#[derive(Default)]
pub(super) struct Pairing {
    /// Our readers that the peer has not heard of. The ring goes when its reader is dropped.
    unoffered: VecDeque<(wire::Offer, Option<Ring>)>,
    gifts: usize,
    /// For each name, the peer's readers that no writer has taken, or else our writers that wait for one.
    offers: BTreeMap<Name, VecDeque<Opened>>,
    openers: BTreeMap<Name, Queue<OpId>>,
}

impl Pairing {
    fn take_offer(&mut self, name: Name) -> Option<Opened> {
        let first = self.offers.get_mut(&name)?.pop_front();
        self.offers.extract_if(name..=name, |_, queue| queue.is_empty()).for_each(drop);
        first
    }

    /// Takes the writer `id` off the queue for `name`, or with `None` the first.
    pub(super) fn take_opener(&mut self, name: Name, id: Option<OpId>) -> Option<OpId> {
        let queue = self.openers.get_mut(&name)?;
        let taken = id.or(queue.front()).filter(|&id| queue.remove(id));
        self.openers.extract_if(name..=name, |_, queue| queue.is_empty()).for_each(drop);
        taken
    }

    /// Unmaps the ring of a reader that has gone, since it no longer counts against that reader's heap.
    pub(super) fn drop_ring(&mut self, number: u32) {
        self.offers
            .values_mut()
            .flatten()
            .filter(|it| it.id.number == number)
            .for_each(|it| it.ring = None);
    }
}

impl Pipes<'_> {
    /// Makes the inlet for a reader. [`Self::offer`] follows with its ring.
    pub(crate) fn open_inlet(&mut self, peer: Rank) -> Result<PipeId> {
        self.base.reach(peer)?.check_listening()?;
        let PipePeer { latest, inlets, .. } = self.peer(peer);
        if inlets.len() >= MOST_PIPES {
            let why = "have a reader or await their writer's end, which is the limit";
            return Err(Cause::Limit(format!("{MOST_PIPES} pipes from rank {peer} {why}")).into());
        }
        while {
            *latest = latest.wrapping_add(1);
            inlets.contains_key(latest)
        } {}
        inlets.insert(*latest, Inlet::default());
        Ok(PipeId { peer, number: *latest, side: Side::Reader })
    }

    /// Without a ring, the reader could not be made after all.
    pub(crate) fn offer(
        &mut self,
        id: PipeId,
        name: Name,
        cells: usize,
        element: Element,
        ring: Option<Ring>,
    ) {
        let offer =
            wire::Offer { name, pipe: id.number, cells: cells as u32, element, is_given: 0 };
        self.messages.set_pipe_open(self.base.id(id.peer), id.number, ring.is_some());
        match ring {
            Some(_) if self.base.link(id.peer).is_lost() => {}
            Some(ring) => self.peer(id.peer).pairing.unoffered.push_back((offer, Some(ring))),
            None => _ = self.peer(id.peer).inlets.remove(&id.number),
        }
        self.base.mark_dirty(id.peer);
    }

    #[inline]
    pub(super) fn send_offers(&mut self, link: LinkId) {
        while self.own.peers[link].pairing.gifts < MOST_GIFTS
            && let Some((offer, ring)) = self.own.peers[link].pairing.unoffered.pop_front()
        {
            let (peer, this) = (self.base.links[link].peer, &mut self.own.peers[link]);
            // If the system will not pass the file, a stream serves too.
            let is_given = self.base.links[link].neighbour.is_some()
                && ring.as_ref().zip(self.base.links.mapping(link)).is_some_and(
                    |(ring, mapping)| mapping.give(peer, offer.pipe, &ring.file).is_ok(),
                );
            this.pairing.gifts += usize::from(is_given);
            let inlet = this
                .inlets
                .get_mut(&offer.pipe)
                .expect("an inlet stays until its writer has ended");
            inlet.is_offered = true;
            inlet.stand_in =
                ring.filter(|_| !is_given).map(|ring| StandIn::new(ring.into_stand_in()));
            self.base.post(peer, wire::Offer { is_given: is_given.into(), ..offer });
            if inlet.is_dropped {
                self.signal(peer, offer.pipe, signal::GONE);
            }
        }
    }

    pub(super) fn on_claimed(&mut self, peer: Rank) -> Checked {
        let gifts = &mut self.peer(peer).pairing.gifts;
        *gifts =
            gifts.checked_sub(1).ok_or(Violation("it claimed a ring that it was not given"))?;
        self.base.mark_dirty(peer);
        Ok(())
    }

    pub(crate) fn on_offer(&mut self, peer: Rank, offer: wire::Offer) -> Checked {
        let (link, cells) = (self.base.id(peer), offer.cells as usize);
        let outlets = &self.own.peers[link].outlets;
        let is_full = outlets.len() >= MOST_PIPES
            && outlets.values().filter(|it| !it.is_ended).count() >= MOST_PIPES;
        if !(1..=MOST_CELLS).contains(&cells) || is_full || outlets.contains_key(&offer.pipe) {
            return Err(Violation("it offered an impossible pipe"));
        }
        let (mut outlet, mut ring) = (Outlet::default(), None);
        if offer.is_given != 0 {
            let way = self.base.links[link].neighbour.clone().zip(self.base.links.mapping(link));
            let (neighbour, mapping) =
                way.ok_or(Violation("it gave memory that cannot be mapped"))?;
            match mapping.claim(peer, offer.pipe) {
                Ok(memory) => {
                    // SAFETY: a reader gives its ring once, and a transport lets it be claimed once.
                    ring = Some((unsafe { RingWriter::claim(memory, cells) }?, neighbour))
                }
                Err(error) => outlet.bell.failure = Some(error),
            }
            self.signal(peer, offer.pipe, signal::CLAIMED);
        }
        if outlet.bell.failure.is_some() {
            self.signal(peer, offer.pipe, signal::FAILED);
        }
        self.own.peers[link].outlets.insert(offer.pipe, outlet);
        self.find_writer(
            Opened { id: PipeId { peer, number: offer.pipe, side: Side::Writer }, offer, ring },
            false,
        );
        Ok(())
    }

    pub(crate) fn start_writer(&mut self, peer: Rank, name: Name, element: Element) -> OpId {
        let id = self.start(PipeRequest::Open { name, element, opened: None }, peer);
        if let Err(error) = self.base.reach(peer).and_then(|link| link.check_listening()) {
            self.base.complete(id, Err(error));
            return id;
        }
        let pairing = &mut self.peer(peer).pairing;
        pairing.openers.entry(name).or_default().push_back(id);
        if let Some(opened) = pairing.take_offer(name) {
            self.find_writer(opened, true);
        }
        id
    }

    /// Gives a reader to the first writer that suits it, or else queues it: first if it `is_oldest`.
    pub(super) fn find_writer(&mut self, reader: Opened, is_oldest: bool) {
        let (peer, wire::Offer { name, element: theirs, .. }) = (reader.id.peer, reader.offer);
        while let Some(id) = self.peer(peer).pairing.take_opener(name, None) {
            let PipeRequest::Open { element, opened, .. } = self.request(id) else {
                unreachable!("only writers wait here")
            };
            let ours = *element;
            if theirs.fits(ours) {
                *opened = Some(reader.into());
                return self.base.complete(id, Ok(()));
            }
            self.base.complete(id, Err(Cause::ElementMismatch { rank: peer, theirs, ours }.into()));
        }
        if !self.base.link(peer).is_lost() {
            let offers = self.peer(peer).pairing.offers.entry(name).or_default();
            offers.insert(if is_oldest { 0 } else { offers.len() }, reader);
        }
    }

    pub(crate) fn take_opened(&mut self, id: OpId) -> Option<Opened> {
        if let PipeRequest::Open { opened, .. } = self.request(id) {
            opened.take().map(|opened| *opened)
        } else {
            None
        }
    }

    pub(super) fn fail_openers(&mut self, peer: Rank, error: &Error) {
        for id in take(&mut self.peer(peer).pairing.openers)
            .into_values()
            .flat_map(|mut queue| queue.take_all())
        {
            self.base.complete(id, Err(error.clone()));
        }
    }

    /// The reader is dropped after it has `taken` so many messages.
    pub(crate) fn drop_inlet(&mut self, PipeId { peer, number, .. }: PipeId, taken: u64) {
        self.messages.set_pipe_open(self.base.id(peer), number, false);
        let PipePeer { inlets, pairing, .. } = self.peer(peer);
        let Some(inlet) = inlets.get_mut(&number) else { return };
        (inlet.is_dropped, inlet.stand_in) = (true, None);
        if inlet.is_ended {
            inlets.remove(&number);
        } else if inlet.is_offered {
            self.base.post(
                peer,
                wire::Signal { pipe: number, kind: signal::GONE, cells: 0, messages: taken as u32 },
            );
        } else {
            pairing
                .unoffered
                .iter_mut()
                .filter(|(offer, _)| offer.pipe == number)
                .for_each(|(_, ring)| *ring = None);
        }
        self.messages().review_messages(Some(peer));
    }
}
