//! What waits to be written to one connection, and in which order.
//!
//! A chunk that has started goes first, then the queued records, and then one chunk of each *flow* in
//! turn. A flow is the data of one of our writes, or of our answer to a read.

use std::collections::VecDeque;
use std::iter::once;
use std::ops::Range;

use smallvec::SmallVec;
use zerocopy::IntoBytes;

use super::head::{CHUNK, HEAD, Head, kind, offsets};
use super::span::{MOST_BUFFERS, Source, Span};

/// The chunks and the bytes that are offered in one system call. Each call ends in a short segment, which costs
/// as much as a full one. A full socket takes only the start of the offer.
const CHUNKS_AT_ONCE: usize = 32;
const BYTES_AT_ONCE: usize = 4 * CHUNK;

struct Flow {
    /// The kind is `WRITE` or `DATA`, and the offset is that of `rest`. `key` is ours if the kind is `DATA`.
    head: Head,
    rest: Span,
    whole_len: usize,
}

impl Flow {
    /// The head of the chunk that starts `skipped` bytes into the rest, if there is one.
    fn head_at(&self, skipped: usize) -> Option<Head> {
        let left = self.rest.len().checked_sub(skipped).filter(|&left| left > 0)?;
        let is_last_write = self.head.kind == kind::WRITE && left <= CHUNK;
        let kind = if is_last_write { kind::LAST_WRITE } else { self.head.kind };
        Some(Head {
            kind,
            len: left.min(CHUNK),
            offset: self.head.offset.wrapping_add(skipped),
            ..self.head
        })
    }
}

/// A chunk of which only a part has been written.
struct Started {
    head: Head,
    head_written: usize,
    rest: Span,
}

impl Started {
    fn sources(&self) -> impl Iterator<Item = Source<'_>> {
        once(self.head.as_bytes()[self.head_written..].into())
            .chain(self.rest.sources(0, self.rest.len()))
    }

    /// Takes this chunk's share off `written`. Returns true if the chunk is whole.
    fn advance(&mut self, written: &mut usize) -> bool {
        self.head_written += take_up_to(written, HEAD - self.head_written);
        self.rest.advance(take_up_to(written, self.rest.len()));
        self.rest.len() == 0
    }
}

fn take_up_to(count: &mut usize, most: usize) -> usize {
    let taken = most.min(*count);
    *count -= taken;
    taken
}

#[derive(Default)]
pub struct Outbox {
    started: Option<Started>,
    /// Whole records, of which the first may have started.
    records: VecDeque<u8>,
    flows: VecDeque<Flow>,
    /// The payload of the chunks that have started.
    pub(super) sent: u64,
}

impl Outbox {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.started.is_none() && self.records.is_empty() && self.flows.is_empty()
    }

    pub fn queued_bytes(&self) -> usize {
        self.records.len()
    }

    pub fn flows(&self) -> usize {
        self.flows.len()
    }

    /// The whole length of the flow whose turn is next, or zero.
    pub fn next_flow_len(&self) -> usize {
        self.flows.front().map_or(0, |flow| flow.whole_len)
    }

    /// Queues a record that consists of `parts`, less the bytes that have been `written`.
    pub fn push(&mut self, parts: &[&[u8]], mut written: usize) {
        parts
            .iter()
            .for_each(|part| self.records.extend(&part[take_up_to(&mut written, part.len())..]));
    }

    pub fn push_head(&mut self, head: Head) {
        self.push(&[head.as_bytes()], 0);
    }

    /// `data` is not empty.
    pub fn push_flow(&mut self, head: Head, data: Span) {
        self.flows.push_back(Flow { head, whole_len: data.len(), rest: data });
    }

    /// Whether some of our write with `ticket` has yet to go.
    pub fn is_writing(&self, ticket: u32) -> bool {
        let mut heads =
            self.flows.iter().map(|it| &it.head).chain(self.started.iter().map(|it| &it.head));
        heads.any(|head| head.kind != kind::DATA && head.ticket == ticket)
    }

    /// The offsets in the memory with `key` that reads have yet to be given.
    pub(super) fn unread(&self, key: u64) -> impl Iterator<Item = Range<u64>> {
        let flows = self.flows.iter().map(|it| (it.head, it.head.offset, it.rest.len()));
        let started = self.started.iter().map(|it| (it.head, it.head.offset, it.head.len));
        (flows.chain(started).filter(move |(head, ..)| head.kind == kind::DATA && head.key == key))
            .map(|(_, offset, len)| offsets(offset, len))
    }

    /// Refuses the rest of each read of the memory with `key`, and lets go of that memory.
    pub fn revoke(&mut self, key: u64) {
        let is_hit = |head: &Head| head.kind == kind::DATA && head.key == key;
        if self.started.as_ref().is_some_and(|it| is_hit(&it.head)) {
            self.copy_started();
        }
        self.end_flows(is_hit);
    }

    /// Lets go of the memory of a chunk that our write with `ticket` has started.
    pub(super) fn copy_started_write(&mut self, ticket: u32) {
        let is_hit = |it: &Started| it.head.kind != kind::DATA && it.head.ticket == ticket;
        if self.started.as_ref().is_some_and(is_hit) {
            self.copy_started();
        }
    }

    /// Sends no more chunks of the flows that `is_hit`, and tells the peer that each has ended.
    pub(super) fn end_flows(&mut self, mut is_hit: impl FnMut(&Head) -> bool) {
        self.flows.retain(|Flow { head, .. }| {
            let is_hit = is_hit(head);
            let end = match head.kind {
                kind::DATA => Head::answer(kind::REFUSED, head.ticket),
                _ => Head { key: head.key, ..Head::answer(kind::LAST_WRITE, head.ticket) },
            };
            if is_hit {
                self.records.extend(end.as_bytes());
            }
            !is_hit
        });
    }

    /// Drops the flows and lets go of all memory. The queued records can still be written.
    pub fn keep_records(&mut self) {
        self.flows.clear();
        self.started.take_if(|_| self.records.is_empty());
        self.copy_started();
    }

    /// The peer has been promised the whole of a chunk that has started, so its rest becomes a copy.
    fn copy_started(&mut self) {
        let Some(started) = self.started.take() else { return };
        let (mut bytes, mut at) = (vec![0; HEAD - started.head_written + started.rest.len()], 0);
        started.sources().for_each(|mut source| at += source.drain_into(&mut bytes[at..]));
        bytes.extend(&self.records);
        self.records = bytes.into();
    }

    /// Offers the next bytes to `write`, which says how many it has taken, and returns that number.
    /// `write` takes at most `room` bytes.
    pub fn write_with<E>(
        &mut self,
        mut room: usize,
        write: impl FnOnce(&[Source<'_>]) -> Result<usize, E>,
    ) -> Result<usize, E> {
        let (mut budget, flows) = (BYTES_AT_ONCE, &self.flows);
        let turn = |skipped| {
            flows.iter().filter_map(move |flow| Some((flow.head_at(skipped)?, flow, skipped)))
        };
        let chunks: SmallVec<[_; CHUNKS_AT_ONCE]> = (0..BYTES_AT_ONCE)
            .step_by(CHUNK)
            .flat_map(turn)
            .take(CHUNKS_AT_ONCE)
            .take_while(|(head, ..)| take_up_to(&mut budget, head.len) > 0)
            .collect();
        let flowing = chunks.iter().flat_map(|(head, flow, skipped)| {
            once(head.as_bytes().into()).chain(flow.rest.sources(*skipped, head.len))
        });
        let sources: SmallVec<[Source<'_>; 3 * CHUNKS_AT_ONCE]> =
            (self.started.iter().flat_map(Started::sources))
                .chain(<[&[u8]; 2]>::from(self.records.as_slices()).map(Source::from))
                .chain(flowing)
                .filter(|source| source.len() > 0)
                .take(MOST_BUFFERS)
                .take_while(|source| take_up_to(&mut room, source.len()) > 0)
                .collect();
        let written = write(&sources)?;
        drop(sources);
        drop(chunks);
        self.advance(written);
        Ok(written)
    }

    fn advance(&mut self, mut written: usize) {
        self.started.take_if(|started| started.advance(&mut written));
        self.records.drain(..take_up_to(&mut written, self.records.len()));
        if self.records.is_empty() {
            // An idle link keeps room for its answers only.
            self.records.shrink_to(32 * HEAD);
        }
        while written > 0 {
            let mut flow = self.flows.pop_front().expect("no more is written than was offered");
            let head = flow.head_at(0).expect("a flow is not empty");
            let rest = flow.rest.part(0, head.len).expect("the chunk is a part of the flow");
            self.started = Some(Started { head, head_written: 0, rest });
            self.started.take_if(|started| started.advance(&mut written));
            self.sent += head.len as u64;
            flow.rest.advance(head.len);
            flow.head.offset = flow.head.offset.wrapping_add(head.len);
            if flow.rest.len() > 0 {
                self.flows.push_back(flow);
            }
        }
    }
}
