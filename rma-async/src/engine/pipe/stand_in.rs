//! Writes a pipe's ring for a writer that cannot map it, and tells that writer what has been freed.

use std::mem::take;

use rma_core::error::{Checked, Violation};
use rma_core::pipe::{self, cells_for, signal};
use rma_core::{Rank, wire};

use super::{PipeId, Pipes, Side};
use crate::memory::RingWriter;

const MALFORMED: Violation =
    Violation("it sent a pipe more than it has room for, or what is no message");
pub(super) struct StandIn {
    ring: RingWriter,
    /// The message whose bytes are still coming.
    filling: Option<Filling>,
    /// The cells and messages that are in use, as far as the writer knows.
    known: (usize, usize),
    /// The writer waits for room.
    is_wanted: bool,
}

struct Filling {
    len: usize,
    done: usize,
    /// Where the bytes go if no hole has room.
    spill: Option<Vec<u8>>,
}

impl StandIn {
    pub(super) fn new(ring: RingWriter) -> Self {
        ring.arm();
        Self { ring, filling: None, known: (0, 0), is_wanted: false }
    }

    /// Takes in one frame. `spill` gets each message that has found no hole, with its position.
    fn read(&mut self, mut bytes: &[u8], mut spill: impl FnMut(u64, Vec<u8>)) -> Checked {
        while !bytes.is_empty() {
            if self.filling.is_none() {
                let head;
                (head, bytes) = bytes.split_first_chunk().ok_or(MALFORMED)?;
                self.begin(pipe::Entry(u64::from_le_bytes(*head)))?;
            }
            let Some(Filling { len, done, spill: spilled }) = &mut self.filling else { continue };
            let part;
            (part, bytes) = bytes.split_at(bytes.len().min(*len - *done));
            match spilled {
                Some(spilled) => spilled.extend_from_slice(part),
                None => self.ring.draft_mut(*len)[*done..][..part.len()].copy_from_slice(part),
            }
            *done += part.len();
            // The reader is woken after each frame, whatever its doorbell says.
            _ = match self.filling.take_if(|filling| filling.done == filling.len) {
                Some(Filling { len, spill: None, .. }) => self.ring.send_draft(len),
                Some(Filling { len, spill: Some(spilled), .. }) => {
                    spill(self.ring.position(), spilled);
                    self.ring.send_spilled(cells_for(len))
                }
                None => false,
            };
        }
        Ok(())
    }

    fn begin(&mut self, entry: pipe::Entry) -> Checked {
        let (len, cells) = (entry.bytes(), cells_for(entry.bytes()));
        match entry.kind() {
            pipe::Kind::Want => {
                self.is_wanted = true;
                return Ok(());
            }
            _ if !self.ring.budget().has(cells) => return Err(MALFORMED),
            pipe::Kind::End => return Err(MALFORMED),
            pipe::Kind::Spilled => _ = self.ring.send_spilled(cells),
            pipe::Kind::InRing => {
                let spill = (!self.ring.find_hole(len)?).then(Vec::new);
                self.filling = Some(Filling { len, done: 0, spill });
            }
        }
        self.known = (self.known.0 + cells, self.known.1 + 1);
        Ok(())
    }

    /// The cells and messages that have been freed, and that the writer has not been told of.
    fn debt(&self) -> (usize, usize) {
        let (cells, messages) = self.ring.budget().spent();
        let filling = self.filling.as_ref().map_or((0, 0), |filling| (cells_for(filling.len), 1));
        (self.known.0 - cells - filling.0, self.known.1 - messages - filling.1)
    }
}

impl Pipes<'_> {
    fn stand_in(&mut self, peer: Rank, number: u32) -> Option<&mut StandIn> {
        self.peer(peer).inlets.get_mut(&number)?.stand_in.as_mut()
    }

    pub(crate) fn on_stream(&mut self, peer: Rank, stream: wire::Stream, bytes: &[u8]) -> Checked {
        let (id, is_broken) =
            (PipeId { peer, number: stream.pipe, side: Side::Reader }, stream.is_broken != 0);
        let inlets = &mut self.peer(peer).inlets;
        let inlet = inlets.get_mut(&id.number).filter(|inlet| inlet.is_offered && !inlet.is_ended);
        let inlet = inlet.ok_or(Violation("it wrote to a pipe that it does not have"))?;
        if bytes.is_empty() {
            if inlet.stand_in.as_ref().is_some_and(|stand_in| stand_in.filling.is_some()) {
                return Err(MALFORMED);
            }
            let is_streamed =
                inlet.stand_in.take().map(|stand_in| stand_in.ring.end(is_broken)).is_some();
            inlet.is_ended = true;
            if inlet.is_dropped {
                inlets.remove(&id.number);
            }
            if is_streamed && !is_broken {
                self.signal(peer, id.number, signal::ENDED);
            }
            if !is_broken {
                // The writer's close waits for its spilled messages, and must not wait for the program to read.
                self.messages().prefetch(peer, |tag| id.has_tag(tag));
            }
        } else if let Some(stand_in) = &mut inlet.stand_in {
            let mut spills = Vec::new();
            let read = stand_in.read(bytes, |position, bytes| spills.push((position, bytes)));
            spills.into_iter().for_each(|(position, bytes)| {
                self.messages().on_spilled(peer, id.tag(position), bytes)
            });
            read?;
            self.review_debt(peer, id.number);
        }
        self.ring(id);
        Ok(())
    }

    /// Tells the writer at once if half of the ring is owed to it, and at the next poll if it waits for less.
    pub(super) fn review_debt(&mut self, peer: Rank, number: u32) {
        let Some(stand_in) = self.stand_in(peer, number) else { return };
        stand_in.ring.arm();
        stand_in.ring.reap().expect("only this process frees");
        let (cells, _) = stand_in.debt();
        if cells * 2 >= stand_in.ring.budget().cells() {
            self.pay_debt(peer, number);
        } else if cells > 0 && take(&mut stand_in.is_wanted) {
            self.peer(peer).debtors.push(number);
            self.base.put_off(peer);
        }
    }

    pub(super) fn pay_debts(&mut self, peer: Rank) {
        while let Some(number) = self.peer(peer).debtors.pop() {
            self.pay_debt(peer, number);
        }
    }

    fn pay_debt(&mut self, peer: Rank, pipe: u32) {
        let Some(stand_in) = self.stand_in(peer, pipe) else { return };
        let (cells, messages @ 1..) = stand_in.debt() else { return };
        stand_in.known = (stand_in.known.0 - cells, stand_in.known.1 - messages);
        stand_in.is_wanted = false;
        self.base.post(
            peer,
            wire::Signal {
                pipe,
                kind: signal::FREED,
                cells: cells as u32,
                messages: messages as u32,
            },
        );
    }
}
