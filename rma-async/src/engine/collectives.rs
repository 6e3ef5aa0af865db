//! Runs collectives, one after another, as messages with a tag of their own.
//!
//! At each meeting, partners first swap their intents, with the data if it is small. Large data
//! follows only if they agree. A rank that fails tells all its later partners at once, and leaves
//! receives behind for their intents, so that the next collective finds its own.

use std::collections::VecDeque;
use std::ops::Range;

use rma_core::Rank;
use rma_core::collective::{Call, Errand, INLINE, Intent, LETTER, Merge};
use rma_core::element::Element;
use rma_core::error::{Cause, Error, ErrorKind, Result};
use rma_core::matching::Pattern;
use rma_core::ops::OpId;

use super::op::{Found, Op, Work};
use super::{Shape, State};
use crate::memory::{Fill, Raw};

pub(super) struct Collectives {
    /// It is random, and so no tag of the program's, as surely as no two generations are the same.
    pub(super) tag: u64,
    entered: u64,
    /// The first is under way.
    queue: VecDeque<Collective>,
}

/// The memory of a collective. Data that is merged, and too large to go inline, comes into `scratch`.
#[derive(Default)]
pub(crate) struct Buffers {
    pub(crate) data: Option<Raw>,
    pub(crate) scratch: Option<Raw>,
}

struct Collective {
    id: OpId,
    intent: Intent,
    buffers: Buffers,
    /// The first is under way.
    errands: VecDeque<Errand>,
    stage: Stage,
    /// Sends and receives that have not ended.
    parts: usize,
    error: Option<Error>,
}

enum Stage {
    Between,
    /// Holds the partner's letter, and its length, once that has come.
    Greeting(Option<(Raw, usize)>),
    /// The data is in pieces, of which those with these indices are being sent and filled.
    Exchanging {
        pieces: Vec<Option<Raw>>,
        sent: Option<usize>,
        filled: Option<usize>,
    },
    Merging,
}

/// Arithmetic that needs no lock.
pub(crate) struct Fold(Merge, Raw, Raw);

impl Fold {
    pub(super) fn len(&self) -> usize {
        self.1.len()
    }

    pub(super) fn run(self) -> Buffers {
        let Self(merge, mut data, mut scratch) = self;
        merge.apply(data.bytes_mut(), scratch.bytes_mut());
        Buffers { data: Some(data), scratch: Some(scratch) }
    }
}

impl Collectives {
    pub(super) fn new(tag: u64) -> Self {
        Self { tag, entered: 0, queue: VecDeque::new() }
    }

    pub(super) fn is_idle(&self) -> bool {
        self.queue.is_empty()
    }
}

impl State {
    /// A rank that has `failed` at the call still takes its turn, so that the others fail too.
    pub(crate) fn start_collective(
        &mut self,
        call: Call,
        buffers: Buffers,
        failed: Option<Error>,
    ) -> OpId {
        let mut op = Op::new(Work::Collective, None, None);
        if let Err(error) = self.check_running() {
            op.buffer = buffers.data;
            self.free(buffers.scratch);
            return self.fail(op, error);
        }
        let (id, intent) = (self.ops.insert(op), call.intent(self.collectives.entered));
        let errands = call.errands(self.rank, self.size).collect();
        self.collectives.entered += 1;
        let new = Collective {
            id,
            intent,
            buffers,
            errands,
            stage: Stage::Between,
            parts: 0,
            error: failed,
        };
        self.collectives.queue.push_back(new);
        self.advance_collectives();
        id
    }

    pub(super) fn on_collective_part(&mut self, parent: OpId, part: Op, result: Result<()>) {
        let (partner, has_failed_here) = (part.peer, result.as_ref().is_err_and(is_local));
        let is_made_good = self.end_collective_part(parent, part, result);
        // The partner would wait for ever for its message, or for the receiver of its own.
        if let Some(partner) = partner.filter(|_| has_failed_here && !is_made_good) {
            self.disconnect(partner);
        }
        self.advance_collectives();
    }

    /// Tells whether an empty message stands in for one that could not be sent.
    fn end_collective_part(&mut self, parent: OpId, mut part: Op, mut result: Result<()>) -> bool {
        let Some(this) = self.collectives.queue.front_mut().filter(|this| this.id == parent) else {
            self.free(part.buffer);
            return false;
        };
        let (partner, wanted) = (this.errands[0].partner, this.errands[0].take.len());
        let received = match &part.work {
            Work::Receive(receive) => match receive.found() {
                Found::Arrival { len, .. } => Some(len),
                _ => Some(0),
            },
            _ => None,
        };
        let mut owes_stand_in = false;
        match (&mut this.stage, received) {
            (Stage::Greeting(letter), Some(len)) => {
                *letter = part.buffer.take().map(|raw| (raw, len))
            }
            (Stage::Exchanging { pieces, filled, .. }, Some(len)) => {
                *filled.map_or(&mut this.buffers.scratch, |index| &mut pieces[index]) =
                    part.buffer.take();
                if result.is_ok() && len != wanted {
                    result = Err(Cause::PeerLimit { rank: partner }.into());
                }
            }
            (Stage::Exchanging { pieces, sent: Some(index), .. }, None) => {
                pieces[*index] = part.buffer.take();
                owes_stand_in = result.as_ref().is_err_and(is_local);
            }
            _ => {}
        }
        this.error = this.error.take().or(result.err());
        this.parts -= 1;
        if owes_stand_in {
            this.parts += 1;
            this.stage.forget_send();
            self.send_part(parent, partner, self.spare_memory(0));
        }
        self.free(part.buffer);
        owes_stand_in
    }

    pub(super) fn on_folded(&mut self, buffers: Buffers) {
        let this = self.collectives.queue.front_mut().expect("it waits for its fold");
        (this.buffers, this.parts) = (buffers, 0);
        self.advance_collectives();
    }

    fn advance_collectives(&mut self) {
        while let Some(mut this) = self.collectives.queue.pop_front_if(|this| this.parts == 0) {
            if self.step_collective(&mut this) {
                self.collectives.queue.push_front(this);
            } else {
                self.end_collective(this);
            }
        }
    }

    /// Takes the step that follows the end of all its parts, and tells whether it goes on.
    fn step_collective(&mut self, this: &mut Collective) -> bool {
        match std::mem::replace(&mut this.stage, Stage::Between) {
            Stage::Between if this.error.is_some() || this.errands.is_empty() => return false,
            Stage::Between => {
                let Errand { partner, give, .. } = this.errands[0].clone();
                let data = this.buffers.data.as_ref().filter(|_| give.len() <= INLINE);
                self.greet(
                    this.id,
                    partner,
                    this.intent,
                    data.map_or(&[], |data| &data.bytes()[give]),
                );
                (this.stage, this.parts) = (Stage::Greeting(None), 2);
                return true;
            }
            Stage::Greeting(mut letter) => {
                if let (Some((letter, len)), None) = (&mut letter, &this.error) {
                    this.error = this.read_letter(&mut letter.bytes_mut()[..*len]).err();
                }
                self.free(letter.map(|(letter, _)| letter));
                if this.error.is_none() {
                    self.exchange(this);
                }
            }
            Stage::Exchanging { pieces, filled, .. } => {
                this.buffers.data = rejoin(pieces);
                if this.error.is_none() && filled.is_none() && this.errands[0].take.len() > INLINE {
                    self.merge(this);
                }
            }
            Stage::Merging => {}
        }
        if this.parts == 0 {
            this.errands.pop_front();
        }
        true
    }

    fn end_collective(&mut self, this: Collective) {
        let Collective { id, intent, buffers, errands, error, .. } = this;
        if let Some(error) = &error {
            let intent = intent.failed(error, self.rank);
            errands.iter().for_each(|errand| self.greet(id, errand.partner, intent, &[]));
        }
        self.ops[id].buffer = buffers.data;
        self.free(buffers.scratch);
        self.complete(id, error.map_or(Ok(()), Err));
        self.nudge_close();
    }

    /// Sends our letter and receives the partner's, as two parts.
    fn greet(&mut self, id: OpId, partner: Rank, intent: Intent, data: &[u8]) {
        let ours = self.spare_memory(size_of::<Intent>() + data.len()).map(|mut letter| {
            intent.write(data, letter.bytes_mut());
            letter
        });
        self.send_part(id, partner, ours);
        self.receive_part(id, partner, self.spare_memory(LETTER));
    }

    /// A full heap must not keep a rank from saying that it has failed.
    fn spare_memory(&self, len: usize) -> Result<Raw> {
        self.heap.allocate(len, Fill::Replacement)
    }

    fn send_part(&mut self, id: OpId, partner: Rank, buffer: Result<Raw>) {
        let (tag, element) = (self.collectives.tag, Element::of::<u8>());
        let mut op = Op::new(Work::Send { tag, element, region: None }, Some(partner), None);
        let admitted = buffer.and_then(|buffer| {
            op.buffer = Some(buffer);
            self.check_can_wait(Pattern::new(tag, Some(partner)))
        });
        let part = match admitted {
            Ok(()) => self.enqueue_message(partner, op),
            Err(error) => self.fail(op, error),
        };
        self.adopt(id, part);
    }

    fn receive_part(&mut self, id: OpId, partner: Rank, buffer: Result<Raw>) {
        let (pattern, buffer) = (Pattern::new(self.collectives.tag, Some(partner)), buffer.ok());
        let shape = buffer.as_ref().map_or(Shape::Any, |buffer| Shape::AtMost(buffer.len()));
        let part = self.start_receive(pattern, Element::of::<u8>(), shape, buffer);
        self.adopt(id, part);
    }

    /// Starts to move what was too large for the letters, if anything was.
    fn exchange(&mut self, this: &mut Collective) {
        let Errand { partner, give, take, merge } = this.errands[0].clone();
        let [give, take] =
            [give, take].map(|range| Some(range).filter(|range| range.len() > INLINE));
        let Some(data) = this.buffers.data.take_if(|_| give.is_some() || take.is_some()) else {
            return;
        };
        let in_place = take.clone().filter(|_| merge == Merge::Replace);
        let (mut pieces, [sent, filled]) = cut(data, [give, in_place]);
        let mut piece = |index: usize| pieces[index].take();
        let (source, destination) = (sent.and_then(&mut piece), filled.and_then(piece));
        let destination = take.and_then(|_| destination.or_else(|| this.buffers.scratch.take()));
        this.parts = usize::from(source.is_some()) + usize::from(destination.is_some());
        this.stage = Stage::Exchanging { pieces, sent, filled };
        source.into_iter().for_each(|source| self.send_part(this.id, partner, Ok(source)));
        destination.into_iter().for_each(|room| self.receive_part(this.id, partner, Ok(room)));
    }

    fn merge(&mut self, this: &mut Collective) {
        let Buffers { data: Some(data), scratch: Some(scratch) } =
            std::mem::take(&mut this.buffers)
        else {
            unreachable!("an exchange that succeeds gives both back")
        };
        let fold = Fold(this.errands[0].merge, data, scratch);
        if fold.len() < self.settings.offload_threshold {
            this.buffers = fold.run();
        } else {
            (this.stage, this.parts) = (Stage::Merging, 1);
            self.need_fold(fold);
        }
    }
}

impl Stage {
    fn forget_send(&mut self) {
        if let Self::Exchanging { sent, .. } = self {
            *sent = None;
        }
    }
}

impl Collective {
    fn read_letter(&mut self, letter: &mut [u8]) -> Result<()> {
        let Errand { partner, take, merge, .. } = self.errands[0].clone();
        let inline = Some(take).filter(|take| take.len() <= INLINE).unwrap_or(0..0);
        let theirs = self.intent.check(partner, letter, inline.len())?;
        let data = self.buffers.data.as_mut().expect("one that has not failed has its data");
        merge.apply(&mut data.bytes_mut()[inline], theirs);
        Ok(())
    }
}

/// Whether it comes from this rank's want of memory or registrations, which the partner cannot know of.
fn is_local(error: &Error) -> bool {
    error.rank().is_none() && error.kind() != ErrorKind::Closed
}

/// Cuts `data` so that each of the `ranges`, which share no byte, is a piece, and gives their indices.
fn cut(mut data: Raw, ranges: [Option<Range<usize>>; 2]) -> (Vec<Option<Raw>>, [Option<usize>; 2]) {
    let ends = ranges.iter().flatten().flat_map(|range| [range.start, range.end]);
    let mut starts: Vec<usize> = ends.chain([0]).filter(|&at| at < data.len()).collect();
    starts.sort_unstable();
    starts.dedup();
    let mut pieces: Vec<_> = starts[1..].iter().rev().map(|&at| Some(data.split_off(at))).collect();
    pieces.push(Some(data));
    pieces.reverse();
    (pieces, ranges.map(|range| starts.binary_search(&range?.start).ok()))
}

/// `None` if a piece has been lost with a peer.
fn rejoin(pieces: Vec<Option<Raw>>) -> Option<Raw> {
    pieces.into_iter().reduce(|head, tail| {
        let mut head = head?;
        head.join(tail?).ok().map(|()| head)
    })?
}
