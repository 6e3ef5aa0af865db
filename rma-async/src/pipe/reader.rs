//! [`PipeReader`].

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::element::Element;
use rma_core::error::{Cause, Error, ErrorKind, Result, Violation, invalid};
use rma_core::pipe::{CELL, Kind, MOST_CELLS, cells_for};

use super::PipeMessage;
use super::end::{End, digest};
use crate::Operation;
use crate::finish::{self};
use crate::memory::{Raw, Ring, RingReader};
use crate::operation::{Entry, poll_budget};
use crate::progress::Handle;

/// The reading end of a pipe, from [`Peer::pipe_reader`](crate::Peer::pipe_reader).
///
/// Messages arrive in this rank's memory with no call from it, in order, and are read where they are.
/// It is also a [`Stream`](futures::Stream) of them, which ends after an error. One of bytes is tokio's
/// [`AsyncRead`](tokio::io::AsyncRead) and [`AsyncBufRead`](tokio::io::AsyncBufRead), which run the messages together.
///
/// Dropping it breaks the pipe: what has not been read is lost, and the writer's sends and `close` fail.
///
/// ```
/// # futures::executor::block_on(async {
/// # let worlds = rma_async::World::local(2)?;
/// # let (producer, consumer) = (worlds[1].peer(0)?, worlds[0].peer(1)?);
/// let mut reader = producer.pipe_reader::<f32>("samples", 4096)?;
///
/// // At the producer:
/// let mut writer = consumer.pipe_writer::<f32>("samples").await?;
/// writer.send([1.0, 2.0]).await?;
/// let mut next = writer.reserve(100).await?; // on one host, the reader's own memory
/// next.fill(3.0);
/// next.commit()?;
/// writer.close().await?;
///
/// let mut sum = 0.0;
/// while let Some(message) = reader.recv().await? {
///     sum += message.iter().sum::<f32>();
/// }
/// assert_eq!(sum, 303.0);
/// # Ok::<(), rma_async::Error>(()) }).unwrap();
/// ```
pub struct PipeReader<T> {
    /// The receive of the next message, if that is spilled.
    spill: Option<Operation<Raw>>,
    /// A message that has been partly read as a stream of bytes.
    pub(super) partial: Option<PipeMessage<T>>,
    ring: RingReader,
    end: End,
    /// Why a spilled message will never come.
    failure: Option<Error>,
    /// As a stream, it has given its last item.
    pub(super) is_terminated: bool,
    has_yielded: bool,
}

impl<T: Pod> PipeReader<T> {
    pub(crate) fn open(
        handle: &Arc<Handle>,
        peer: Rank,
        name: &str,
        capacity: usize,
    ) -> Result<Self> {
        let element = Element::of::<T>();
        let Some(bytes @ 1..) =
            capacity.checked_mul(size_of::<T>()).filter(|&bytes| bytes <= MOST_CELLS * CELL)
        else {
            return Err(invalid(format!(
                "a pipe has room for one element to 1 GiB, not for {capacity} of {} bytes",
                size_of::<T>()
            )));
        };
        let (id, engine) =
            (handle.lock().pipes().open_inlet(peer)?, Arc::downgrade(&handle.engine));
        let wake_writer = move || {
            engine.upgrade().into_iter().for_each(|engine| engine.lock().pipes().wake_other_end(id))
        };
        let (name, cells) = (digest(handle, name), cells_for(bytes));
        let created = Ring::create(&handle.heap, cells, wake_writer);
        let (unoffered, ring) =
            created.inspect_err(|_| handle.lock().pipes().offer(id, name, cells, element, None))?;
        handle.lock().pipes().offer(id, name, cells, element, Some(unoffered));
        let end = End::new(handle.clone(), id);
        Ok(Self {
            spill: None,
            partial: None,
            ring,
            end,
            failure: None,
            is_terminated: false,
            has_yielded: false,
        })
    }

    /// The next message, or `None` once the writer has been closed and all have been read.
    ///
    /// # Errors
    ///
    /// After the messages that had come: [`BrokenPipe`](ErrorKind::BrokenPipe) if the writer was dropped without
    /// being closed, or the error of a rank that is lost or has closed without ending the pipe.
    /// If the heap has no room for a message that is larger than the pipe, that stays queued.
    ///
    /// # Cancel safety
    ///
    /// A message is taken only as the future returns it.
    #[inline]
    pub async fn recv(&mut self) -> Result<Option<PipeMessage<T>>> {
        poll_fn(|cx| self.poll_recv(cx)).await
    }

    #[inline(always)]
    pub(super) fn poll_recv(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<PipeMessage<T>>>> {
        ready!(poll_budget(&mut self.has_yielded, cx));
        if self.partial.is_some() {
            return Poll::Ready(Ok(self.partial.take()));
        }
        if self.ring.has_caught_up() {
            self.ring.prefetch();
        }
        let kind = match self.ring.peek() {
            Some(kind) => kind,
            None => ready!(self.poll_entry(cx))?,
        };
        self.end.stop_waiting();
        let spilled = match kind {
            Kind::InRing => None,
            Kind::Spilled => Some(ready!(self.poll_spilled(cx))?),
            Kind::End if self.ring.is_broken() => {
                return Poll::Ready(Err(Cause::WriterDropped { rank: self.end.id.peer }.into()));
            }
            Kind::End | Kind::Want => return Poll::Ready(Ok(None)),
        };
        let slice = self.ring.take().map_err(|violation| self.end.expel(violation))?;
        let message = PipeMessage::new(slice, spilled);
        if !message.bytes().len().is_multiple_of(size_of::<T>()) {
            return Poll::Ready(Err(self
                .end
                .expel(Violation("it sent a message that is not whole elements"))));
        }
        self.has_yielded = false;
        Poll::Ready(Ok(Some(message)))
    }

    #[inline(never)]
    fn poll_entry(&mut self, cx: &mut Context<'_>) -> Poll<Result<Kind>> {
        let (ring, id) = (&self.ring, self.end.id);
        if ring.has_stand_in() || !self.end.spin(|| ring.peek().is_some()) {
            ready!(self.end.poll_until(cx, |driver| {
                // An end of the writer's rank is known only after all that it has written can be seen.
                if ring.peek().is_none() {
                    ring.arm();
                }
                if ring.peek().is_some() {
                    Ok(true)
                } else {
                    driver.pipes().check(id).map(|()| false)
                }
            }))?;
        }
        Poll::Ready(
            ring.peek()
                .ok_or_else(|| self.end.expel(Violation("it took back a message of a pipe"))),
        )
    }

    #[inline(never)]
    fn poll_spilled(&mut self, cx: &mut Context<'_>) -> Poll<Result<Raw>> {
        self.failure.clone().map_or(Ok(()), Err)?;
        let End { handle, id, .. } = &self.end;
        let receive = self.spill.get_or_insert_with(|| {
            let entry = Entry::start(handle, |driver| {
                driver.pipes().start_spill_receive(*id, self.ring.position())
            });
            Operation::waiting(entry, finish::raw)
        });
        let result = ready!(Pin::new(receive).poll(cx));
        self.spill = None;
        self.failure =
            result.as_ref().err().filter(|error| error.kind() != ErrorKind::OutOfMemory).cloned();
        Poll::Ready(result)
    }
}

impl<T> Drop for PipeReader<T> {
    fn drop(&mut self) {
        self.end.taken = self.ring.position() - u64::from(self.partial.is_some());
        self.ring.leave(self.end.taken);
    }
}

impl<T> fmt::Debug for PipeReader<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PipeReader")
            .field("rank", &self.end.handle.place_of(self.end.id.peer))
            .finish_non_exhaustive()
    }
}
