//! The protocol of one open connection, with no I/O: our transfers, the memory that the peer may reach,
//! and what each record from the peer does.

use std::collections::BTreeMap;
use std::mem::take;
use std::net::SocketAddr;
use std::ops::Range;

use crate::Rank;
use crate::error::{Cause, Checked, Violation};
use crate::holes::Holes;
use crate::transport::{Direction, Event, Locator, MAX_FRAME, Moved, Transfer};
use slab::Slab;
use zerocopy::FromBytes;

use super::head::{CHUNK, HEAD, Head, MOST_TRANSFERS, kind, offsets};
use super::outbox::Outbox;
use super::span::{Sink, Source, Span};

/// Frames are refused while this many bytes of records are queued.
pub const FRAME_BACKLOG: usize = 64 << 10;
/// What can be queued for a correct peer: that backlog, one more frame, the copy of a revoked chunk,
/// our answers, and for each of our transfers its request, its cancellation and that of the one before.
const MOST_QUEUED: usize = FRAME_BACKLOG + MAX_FRAME + CHUNK + (2 + 4 * MOST_TRANSFERS) * HEAD;
const INVALID: Violation = Violation("it sent a transfer that is out of bounds or not allowed");
const UNASKED: Violation = Violation("it answered a transfer that was not asked");

#[derive(Debug, PartialEq, Eq)]
pub enum Arrival<'a> {
    Frame(&'a [u8]),
    /// Our transfer with this id has ended.
    Completed {
        id: usize,
        is_revoked: bool,
    },
    /// The peer invites us to dial a further rail.
    Rail(u32, SocketAddr),
}

/// One of our transfers.
struct Ticket {
    id: usize,
    /// How many bytes a read has yet to get. `None` for a write.
    unread: Option<usize>,
    /// Where those belong, unless the read is cancelled.
    room: Option<Span>,
    /// We have cut it short, so it fails whatever the peer answers.
    is_cancelled: bool,
}

#[derive(Default)]
pub struct Channel {
    pub outbox: Outbox,
    tickets: Slab<Ticket>,
    /// A key is never used again, so a write whose last chunk finds its key has been applied whole.
    registered: BTreeMap<u64, Span>,
    last_key: u64,
    /// For each key that has any, the offsets that the peer may not reach.
    barred: BTreeMap<u64, Holes>,
    /// The payload of the chunks that have come.
    received: u64,
    /// The chunk that is arriving. Its length and offset are those of its rest.
    chunk: Option<Head>,
}

impl Arrival<'_> {
    /// The event for an arrival from `peer`. The caller has put a frame where the engine expects it.
    #[inline]
    pub fn into_event(self, peer: Rank) -> Event {
        match self {
            Self::Frame(bytes) => Event::Frame { peer, len: bytes.len() },
            Self::Completed { id, is_revoked: false } => Event::Completed { id, result: Ok(()) },
            Self::Completed { id, is_revoked: true } => {
                Event::Completed { id, result: Err(Cause::Revoked { rank: peer }.into()) }
            }
            Self::Rail(..) => Event::Traffic,
        }
    }
}

impl Channel {
    /// A channel for a further rail, by which the peer reaches the same memory with the same keys.
    pub fn sibling(&self) -> Self {
        let (registered, barred) = (self.registered.clone(), self.barred.clone());
        Self { registered, barred, last_key: self.last_key, ..Self::default() }
    }

    pub fn register(&mut self, memory: Span) -> Locator {
        self.last_key += 1;
        self.registered.insert(self.last_key, memory);
        Locator::new(self.last_key, 0)
    }

    pub fn deregister(&mut self, key: u64) {
        self.registered.remove(&key);
        self.barred.remove(&key);
        self.outbox.revoke(key);
    }

    /// Keeps the peer out of a part of the memory with `key`. Fails if one of its transfers is in there now.
    pub fn bar(&mut self, key: u64, range: Range<u64>) -> Checked {
        let barred = self.barred.entry(key).or_default();
        barred.take_within(range.clone());
        barred.insert(range);
        let writing = self.chunk.filter(|it| it.kind != kind::DATA && it.key == key);
        let mut used = self.outbox.unread(key).chain(writing.map(|it| offsets(it.offset, it.len)));
        if used.any(|range| barred.overlaps(range)) { Err(INVALID) } else { Ok(()) }
    }

    pub fn unbar(&mut self, key: u64, range: Range<u64>) {
        self.barred.get_mut(&key).map(|barred| barred.take_within(range));
    }

    fn is_barred(&self, head: &Head) -> bool {
        let is_ours = matches!(head.kind, kind::WRITE | kind::LAST_WRITE | kind::READ);
        let barred = self.barred.get(&head.key).filter(|_| is_ours);
        barred.is_some_and(|barred| barred.overlaps(offsets(head.offset, head.len)))
    }

    /// The bytes of both sides' transfers since the last call.
    pub fn take_moved(&mut self) -> Moved {
        Moved { sent: take(&mut self.outbox.sent), received: take(&mut self.received) }
    }

    /// How many bytes the chunk that is arriving still has, if there is one.
    #[inline]
    pub fn chunk_left(&self) -> Option<usize> {
        self.chunk.map(|chunk| chunk.len)
    }

    pub fn transfers(&self) -> usize {
        self.tickets.len()
    }

    /// Queues a transfer that is not empty. Fewer than [`MOST_TRANSFERS`] are in flight.
    pub fn start(&mut self, Transfer { id, direction, local, remote }: Transfer<'_>) {
        let (ticket, local) =
            (self.tickets.vacant_key() as u32, Span::new(local, direction == Direction::Read));
        let (len, key, offset) = (local.len(), remote.key, remote.address as usize);
        let room = match direction {
            Direction::Read => {
                self.outbox.push_head(Head { kind: kind::READ, ticket, len, key, offset });
                Some(local)
            }
            Direction::Write => {
                self.outbox.push_flow(Head { kind: kind::WRITE, ticket, len, key, offset }, local);
                None
            }
        };
        self.tickets.insert(Ticket {
            id,
            unread: room.as_ref().map(Span::len),
            room,
            is_cancelled: false,
        });
    }

    /// Cuts short our transfers with `id`, and lets go of their memory. Each ends as revoked once the peer has heard of that.
    pub fn cancel(&mut self, id: usize) {
        for (number, ticket) in self.tickets.iter_mut().filter(|(_, ticket)| ticket.id == id) {
            ticket.is_cancelled = true;
            match ticket.room.take() {
                Some(_) => self.outbox.push_head(Head::answer(kind::CANCEL, number as u32)),
                None => self.outbox.copy_started_write(number as u32),
            }
        }
        self.end_writes(|_, ticket| ticket.is_cancelled);
    }

    /// Sends no more to the peer's memory with `key`, which it has revoked.
    pub fn on_revoked(&mut self, key: u64) {
        self.end_writes(|head, _| head.key == key);
    }

    fn end_writes(&mut self, is_hit: impl Fn(&Head, &Ticket) -> bool) {
        self.outbox.end_flows(|head| {
            let ticket = self.tickets.get_mut(head.ticket as usize);
            let hit = ticket.filter(|ticket| head.kind == kind::WRITE && is_hit(head, ticket));
            hit.map(|ticket| ticket.is_cancelled = true).is_some()
        });
    }

    /// Where the next bytes belong, if they are those of a chunk that is wanted.
    #[inline]
    pub fn sinks(&self) -> Option<impl Iterator<Item = Sink<'_>>> {
        let chunk = self.chunk.as_ref()?;
        let (span, offset) = match chunk.kind {
            kind::DATA => (self.tickets.get(chunk.ticket as usize)?.room.as_ref()?, 0),
            _ => (self.registered.get(&chunk.key)?, chunk.offset),
        };
        span.sinks(offset, chunk.len)
    }

    /// The next `len` bytes of the chunk are in its sinks, or have been discarded.
    pub fn advance(&mut self, len: usize) {
        let Some(chunk) = &mut self.chunk else { return };
        (chunk.len, chunk.offset) = (chunk.len - len, chunk.offset.wrapping_add(len));
        self.received += len as u64;
        if chunk.kind == kind::DATA {
            let Ticket { unread, room, .. } = &mut self.tickets[chunk.ticket as usize];
            *unread = unread.map(|unread| unread - len);
            room.iter_mut().for_each(|room| room.advance(len));
        }
    }

    /// Takes records off `bytes` until one concerns the engine. `None` leaves only the start of a head or a frame.
    #[inline]
    pub fn take<'a>(&mut self, bytes: &mut &'a [u8]) -> Checked<Option<Arrival<'a>>> {
        loop {
            let arrival = if let Some(chunk) = self.chunk {
                let data = bytes.split_off(..chunk.len.min(bytes.len())).unwrap_or_default();
                Source::from(data).scatter(self.sinks().into_iter().flatten());
                self.advance(data.len());
                if data.len() < chunk.len {
                    return Ok(None);
                }
                self.end_chunk(chunk)
            } else {
                let Ok((head, mut rest)) = Head::read_from_prefix(bytes) else { return Ok(None) };
                if head.kind == kind::FRAME {
                    if head.len > MAX_FRAME {
                        return Err(Violation("it sent an overlong frame"));
                    }
                    return Ok(rest
                        .split_off(..head.len)
                        .map(Arrival::Frame)
                        .inspect(|_| *bytes = rest));
                }
                *bytes = rest;
                self.on_head(head)?
            };
            if arrival.is_some() {
                return Ok(arrival);
            }
        }
    }

    fn on_head(&mut self, head: Head) -> Checked<Option<Arrival<'static>>> {
        if self.outbox.queued_bytes() > MOST_QUEUED {
            return Err(Violation("it keeps asking, and takes no answer"));
        }
        let registered = self.registered.get(&head.key);
        match head.kind {
            _ if self.is_barred(&head) => return Err(INVALID),
            kind::WRITE | kind::LAST_WRITE | kind::DATA => {
                let unread = self.tickets.get(head.ticket as usize).and_then(|it| it.unread);
                let may_discard = match head.kind {
                    kind::DATA => unread.is_some_and(|unread| head.len <= unread),
                    _ => registered.is_none(),
                };
                self.chunk = Some(head);
                if head.len > CHUNK || (self.sinks().is_none() && !may_discard) {
                    self.chunk = None;
                    return Err(INVALID);
                }
            }
            kind::READ => match registered.map(|memory| memory.part(head.offset, head.len)) {
                None => self.answer(kind::REFUSED, head.ticket),
                Some(Some(data)) if head.len > 0 && self.outbox.flows() < 2 * MOST_TRANSFERS => {
                    self.outbox.push_flow(Head { kind: kind::DATA, ..head }, data)
                }
                Some(_) => return Err(INVALID),
            },
            kind::RAIL => return Ok(Some(Arrival::Rail(head.ticket, head.door()))),
            kind::CANCEL => {
                self.outbox.end_flows(|it| it.kind == kind::DATA && it.ticket == head.ticket)
            }
            kind::WRITTEN | kind::REFUSED => {
                let is_revoked = head.kind == kind::REFUSED;
                // The buffer of a write that is still going must not return to the program.
                let may_end = match self.tickets.get(head.ticket as usize).ok_or(UNASKED)?.unread {
                    Some(_) => is_revoked,
                    None => !self.outbox.is_writing(head.ticket),
                };
                return if may_end {
                    Ok(Some(self.complete(head.ticket, is_revoked)))
                } else {
                    Err(UNASKED)
                };
            }
            _ => return Err(Violation("it sent a record of an unknown kind")),
        }
        Ok(None)
    }

    fn end_chunk(&mut self, Head { kind, ticket, key, .. }: Head) -> Option<Arrival<'static>> {
        self.chunk = None;
        match kind {
            kind::LAST_WRITE if self.registered.contains_key(&key) => {
                self.answer(kind::WRITTEN, ticket)
            }
            kind::LAST_WRITE => self.answer(kind::REFUSED, ticket),
            kind::DATA if self.tickets[ticket as usize].unread == Some(0) => {
                return Some(self.complete(ticket, false));
            }
            _ => {}
        }
        None
    }

    fn answer(&mut self, kind: u32, ticket: u32) {
        self.outbox.push_head(Head::answer(kind, ticket));
    }

    fn complete(&mut self, ticket: u32, is_revoked: bool) -> Arrival<'static> {
        let Ticket { id, is_cancelled, .. } = self.tickets.remove(ticket as usize);
        Arrival::Completed { id, is_revoked: is_revoked || is_cancelled }
    }
}

#[cfg(test)]
mod tests;
