//! [`PipeWriter`].

use std::fmt;
use std::future::poll_fn;
use std::marker::PhantomData;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::{Cause, Error, Result, invalid};
use rma_core::pipe::{Budget, CELL, Entry, Kind, cells_for};

use super::Reservation;
use super::end::{End, digest};
use crate::Operation;
use crate::engine::pipe::Opened;
use crate::memory::{Fill, Neighbour, Raw, RingWriter, bytes_of};
use crate::operation::poll_budget;
use crate::progress::Handle;

/// The writing end of a pipe, from [`Peer::pipe_writer`](crate::Peer::pipe_writer). [`PipeReader`](crate::PipeReader) has an example.
///
/// A message takes its size, rounded up to 64 bytes, from the pipe's capacity until the reader drops it. The
/// writer waits while the next would not fit, or while 65,535 are out. One that is larger than the whole
/// pipe counts as half of it, and waits in this rank's heap for the reader to fetch it.
///
/// It is also a [`Sink`](futures::Sink) of anything that is a slice of `T`s, and one of bytes is tokio's
/// [`AsyncWrite`](tokio::io::AsyncWrite).
///
/// End the stream with [`close`](Self::close), or with the sink's `close` or the writer's `shutdown`. If it is
/// dropped instead, the reader gets what has been sent and then an error.
///
/// Unlike an [`Operation`], the futures of a pipe's ends borrow them, and do nothing until they are polled.
pub struct PipeWriter<T> {
    way: Way,
    end: End,
    /// What a sink has been given and has had no room for.
    pub(super) held: Option<Vec<u8>>,
    pub(super) cells: usize,
    has_yielded: bool,
    element: PhantomData<fn(T)>,
}

enum Way {
    Mapped(RingWriter, Arc<Neighbour>),
    Streamed {
        budget: Budget,
        position: u64,
        is_backed_up: bool,
    },
    /// A stream's end has yet to be confirmed after so many messages, or the verdict is there.
    Ending(u64),
    Ended(Result<()>),
}

fn ended() -> Error {
    invalid("this pipe has been closed for writing")
}

fn opened<T>(opened: Opened, handle: &Arc<Handle>) -> PipeWriter<T> {
    let (cells, end) = (opened.cells(), End::new(handle.clone(), opened.id));
    let streamed = Way::Streamed { budget: Budget::new(cells), position: 0, is_backed_up: false };
    let way = opened.ring.map_or(streamed, |(ring, neighbour)| Way::Mapped(ring, neighbour));
    PipeWriter { way, end, held: None, cells, has_yielded: false, element: PhantomData }
}

impl<T: Pod> PipeWriter<T> {
    pub(crate) fn open(handle: &Arc<Handle>, peer: Rank, name: &str) -> Operation<Self> {
        let name = digest(handle, name);
        Operation::start(
            handle,
            |driver| driver.pipes().start_writer(peer, name, Element::of::<T>()),
            |wait| wait.map(opened),
        )
    }

    /// The elements that the reader has made room for, rounded up to 64 bytes.
    pub fn capacity(&self) -> usize {
        self.cells * CELL / size_of::<T>()
    }

    /// Waits for room, and sends a copy of `message`, which may have any length.
    ///
    /// Over a network, messages that follow each other closely share a frame. That goes when it is
    /// full, when this rank next waits for anything, at a [`flush`](Self::flush), or else within 2 ms.
    ///
    /// # Errors
    ///
    /// [`BrokenPipe`](crate::ErrorKind::BrokenPipe) once the reader is known to have been dropped, or if either
    /// rank is lost or has closed.
    ///
    /// # Cancel safety
    ///
    /// The message is sent only as the future returns.
    #[inline]
    pub async fn send(&mut self, message: impl AsRef<[T]>) -> Result<()> {
        poll_fn(move |cx| self.poll_send(cx, bytemuck::cast_slice(message.as_ref()))).await
    }

    /// Waits for room for `len` elements, to be filled and then [committed](Reservation::commit).
    ///
    /// On one host they are in the reader's memory, so nothing is copied. The exceptions are a message that is
    /// larger than the pipe, and one for which the messages that the reader holds leave no hole.
    ///
    /// # Errors
    ///
    /// As for [`send`](Self::send).
    ///
    /// # Cancel safety
    ///
    /// Nothing is reserved.
    #[inline]
    pub async fn reserve(&mut self, len: usize) -> Result<Reservation<'_, T>> {
        let len = bytes_of::<T>(len)?;
        poll_fn(|cx| {
            ready!(self.poll_held(cx))?;
            self.poll_room(cx, len)
        })
        .await?;
        let aside = match self.find_hole(len)? {
            true => None,
            false => Some(self.end.handle.heap.allocate(len, Fill::Zeros)?),
        };
        Ok(Reservation { writer: self, aside, len })
    }

    /// Sends what has been held back to share a frame, and waits until the transport has taken it. It
    /// does not wait for the reader.
    ///
    /// # Errors
    ///
    /// If the reader is known to have been dropped with messages unread, or its rank to be lost.
    ///
    /// # Cancel safety
    ///
    /// It still goes.
    pub async fn flush(&mut self) -> Result<()> {
        poll_fn(|cx| self.poll_flushed(cx)).await
    }

    /// Ends the stream, and waits until all of it is in the reader's memory. It waits for the reader
    /// to read only if a message has room neither in the pipe nor in this rank's [quota](crate::Peer::set_quota) there.
    ///
    /// # Errors
    ///
    /// If the reader has been dropped with messages unread, or its rank is lost.
    ///
    /// # Cancel safety
    ///
    /// The writer is dropped. The reader gets a clean end only if it gets the whole stream.
    pub async fn close(mut self) -> Result<()> {
        poll_fn(|cx| self.poll_closed(cx)).await
    }
}

impl<T> PipeWriter<T> {
    #[inline(always)]
    pub(super) fn poll_send(&mut self, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<Result<()>> {
        ready!(self.poll_held(cx))?;
        ready!(self.poll_room(cx, bytes.len()))?;
        Poll::Ready(self.write(bytes))
    }

    #[inline(always)]
    pub(super) fn poll_held(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        let Some(len) = self.held.as_ref().map(Vec::len) else { return Poll::Ready(Ok(())) };
        let room = ready!(self.poll_room(cx, len));
        let held = self.held.take().unwrap_or_default();
        Poll::Ready(room.and_then(|()| self.write(&held)))
    }

    /// Whether `len` bytes can go, as far as is known without asking.
    #[inline(always)]
    pub(super) fn has_room(&self, len: usize) -> bool {
        match &self.way {
            Way::Mapped(ring, _) => ring.budget().has(ring.budget().cost(len)),
            Way::Streamed { budget, is_backed_up, .. } => {
                !is_backed_up && budget.has(budget.cost(len))
            }
            Way::Ending(_) | Way::Ended(_) => false,
        }
    }

    #[inline(always)]
    fn poll_room(&mut self, cx: &mut Context<'_>, len: usize) -> Poll<Result<()>> {
        ready!(poll_budget(&mut self.has_yielded, cx));
        if !self.has_room(len) {
            ready!(self.poll_refill(cx, len))?;
        }
        self.end.stop_waiting();
        self.has_yielded = false;
        Poll::Ready(Ok(()))
    }

    #[inline(never)]
    fn poll_refill(&mut self, cx: &mut Context<'_>, len: usize) -> Poll<Result<()>> {
        let id = self.end.id;
        let ring = match &mut self.way {
            Way::Mapped(ring, _) => ring,
            Way::Streamed { budget, is_backed_up, .. } => {
                let cost = budget.cost(len);
                let refilled =
                    self.end.poll_until(cx, |driver| driver.pipes().refill(id, budget, cost));
                return refilled.map_ok(|()| *is_backed_up = false);
            }
            Way::Ending(_) | Way::Ended(_) => return Poll::Ready(Err(ended())),
        };

        let (cost, mut reaped) = (ring.budget().cost(len), Ok(()));
        let mut reap = |ring: &mut RingWriter| {
            reaped = reaped.and(ring.reap());
            reaped.is_err() || ring.budget().has(cost)
        };
        if !reap(ring) && !self.end.spin(|| reap(ring)) {
            ready!(self.end.poll_until(cx, |driver| {
                if reap(ring) {
                    return Ok(true);
                }
                ring.arm();
                if reap(ring) { Ok(true) } else { driver.pipes().check(id).map(|()| false) }
            }))?;
        }
        Poll::Ready(reaped.map_err(|violation| self.end.expel(violation)))
    }

    /// Whether `len` bytes can be written in place. That makes them the draft.
    #[inline(always)]
    fn find_hole(&mut self, len: usize) -> Result<bool> {
        let Way::Mapped(ring, _) = &mut self.way else { return Ok(false) };
        ring.find_hole(len).map_err(|violation| self.end.expel(violation))
    }

    #[inline(always)]
    pub(super) fn draft(&self, len: usize) -> &[u8] {
        let Way::Mapped(ring, _) = &self.way else { unreachable!("a hole has been found") };
        ring.draft(len)
    }

    #[inline(always)]
    pub(super) fn draft_mut(&mut self, len: usize) -> &mut [u8] {
        let Way::Mapped(ring, _) = &mut self.way else { unreachable!("a hole has been found") };
        ring.draft_mut(len)
    }

    #[inline(always)]
    pub(super) fn send_draft(&mut self, len: usize) -> Result<()> {
        let Way::Mapped(ring, neighbour) = &mut self.way else {
            unreachable!("a hole has been found")
        };
        if ring.is_reader_gone() || neighbour.is_refusing() {
            return Err(self.why_broken());
        }
        if ring.send_draft(len) {
            self.end.wake_other();
        }
        Ok(())
    }

    #[cold]
    fn why_broken(&self) -> Error {
        let known = self.end.handle.lock().pipes().check(self.end.id).err();
        known.unwrap_or_else(|| Cause::BrokenPipe { rank: self.end.id.peer }.into())
    }

    /// Sends a copy of `bytes`, for which there is room.
    #[inline(always)]
    pub(super) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.count(bytes.len());
        self.write_uncounted(bytes)
    }

    #[inline(always)]
    pub(super) fn count(&self, bytes: usize) {
        self.end.handle.count(self.end.id.peer, 1, bytes);
    }

    #[inline(always)]
    fn write_uncounted(&mut self, bytes: &[u8]) -> Result<()> {
        if self.find_hole(bytes.len())?
            && let Way::Mapped(ring, _) = &mut self.way
        {
            ring.fill_draft(bytes);
            return self.send_draft(bytes.len());
        }
        self.write_elsewhere(bytes)
    }

    #[inline(never)]
    fn write_elsewhere(&mut self, bytes: &[u8]) -> Result<()> {
        match self.way {
            Way::Streamed { .. } if cells_for(bytes.len()) <= self.cells => {
                self.stream(Entry::new(Kind::InRing, 0, bytes.len()), bytes)
            }
            _ => self.spill(self.end.handle.heap.copy_of(bytes)?, bytes.len()),
        }
    }

    fn stream(&mut self, entry: Entry, bytes: &[u8]) -> Result<()> {
        let Way::Streamed { budget, position, is_backed_up } = &mut self.way else {
            return Err(ended());
        };
        *is_backed_up = self.end.handle.lock().pipes().stream(self.end.id, entry, bytes)?;
        budget.spend(cells_for(entry.bytes()));
        *position += 1;
        Ok(())
    }

    /// Sends the first `len` bytes of a reservation that is not in the ring.
    pub(super) fn send_aside(&mut self, mut aside: Raw, len: usize) -> Result<()> {
        if cells_for(len) <= self.cells && self.has_room(len) {
            return self.write_uncounted(&aside.bytes()[..len]);
        }
        let reserved = aside.len();
        aside.truncate(len);
        self.spill(aside, reserved)
    }

    /// Sends `bytes` as an ordinary message, which counts as `counted` bytes would.
    fn spill(&mut self, bytes: Raw, counted: usize) -> Result<()> {
        let (id, cells) = (self.end.id, Budget::new(self.cells).cost(counted));
        let position = match &self.way {
            Way::Mapped(ring, _) if ring.is_reader_gone() => return Err(self.why_broken()),
            Way::Mapped(ring, _) => ring.position(),
            Way::Streamed { position, .. } => *position,
            Way::Ending(_) | Way::Ended(_) => return Err(ended()),
        };
        // Under one lock, so that neither the message nor its entry can go without the other.
        let mut driver = self.end.handle.lock();
        driver.pipes().spill(id, position, bytes)?;
        match &mut self.way {
            Way::Mapped(ring, _) => {
                if ring.send_spilled(cells) {
                    driver.pipes().wake_other_end(id);
                }
                Ok(())
            }
            Way::Streamed { budget, position, .. } => {
                budget.spend(cells);
                *position += 1;
                driver.pipes().stream(id, Entry::new(Kind::Spilled, 0, cells * CELL), &[]).map(drop)
            }
            Way::Ending(_) | Way::Ended(_) => unreachable!("it has a position"),
        }
    }

    pub(super) fn poll_flushed(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.poll_held(cx))?;
        let id = self.end.id;
        match self.way {
            Way::Mapped(ref ring, ref neighbour)
                if !ring.is_reader_gone() && !neighbour.is_refusing() =>
            {
                Poll::Ready(Ok(()))
            }
            Way::Mapped(ref ring, _) => Poll::Ready(self.check_ring(ring)),
            Way::Streamed { position: sent, .. } => self.end.poll_until(cx, |driver| {
                Ok(driver.pipes().check_delivered(id, sent)? || driver.pipes().flush(id)?)
            }),
            Way::Ending(_) | Way::Ended(_) => self.poll_closed(cx),
        }
    }

    /// Fails if any message that has been put in the ring will never be read.
    fn check_ring(&self, ring: &RingWriter) -> Result<()> {
        let id = self.end.id;
        match ring.taken_by_gone_reader() {
            Some(taken) if taken == ring.position() => Ok(()),
            Some(_) => Err(Cause::BrokenPipe { rank: id.peer }.into()),
            None => self.end.handle.lock().pipes().check_mapped(id, ring.position()),
        }
    }

    pub(super) fn poll_closed(&mut self, cx: &mut Context<'_>) -> Poll<Result<()>> {
        ready!(self.poll_held(cx))?;
        let id = self.end.id;
        self.way = match std::mem::replace(&mut self.way, Way::Ending(0)) {
            Way::Mapped(ring, _) => {
                let verdict = self.check_ring(&ring);
                ring.end(verdict.is_err());
                Way::Ended(verdict)
            }
            Way::Streamed { position, .. } => Way::Ending(position),
            ended => ended,
        };
        self.end.handle.lock().pipes().end_outlet(id);
        self.end.poll_until(cx, |driver| match self.way {
            Way::Ending(sent) => {
                Ok(driver.pipes().check_delivered(id, sent)? && driver.pipes().check_spills(id)?)
            }
            Way::Ended(ref verdict) => {
                verdict.clone().and_then(|()| driver.pipes().check_spills(id))
            }
            _ => unreachable!("it has just been ended"),
        })
    }
}

impl<T> Drop for PipeWriter<T> {
    fn drop(&mut self) {
        if let Way::Mapped(ring, _) = std::mem::replace(&mut self.way, Way::Ending(0)) {
            ring.end(true);
        }
    }
}

impl<T> fmt::Debug for PipeWriter<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PipeWriter")
            .field("rank", &self.end.handle.place_of(self.end.id.peer))
            .finish_non_exhaustive()
    }
}
