//! The ends of a pipe as a stream and a sink, and as tokio's readers and writers.

use std::io;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytemuck::Pod;
use futures::stream::FusedStream;
use futures::{Sink, Stream};
use rma_core::error::{Error, Result, invalid};
use rma_core::pipe::CELL;
use tokio::io::{AsyncBufRead, AsyncRead, AsyncWrite, ReadBuf};

use super::{PipeMessage, PipeReader, PipeWriter};

/// A write takes at most this part of the pipe, so that the two ends can work at once.
const WRITES_PER_RING: usize = 4;

impl<T: Pod> Stream for PipeReader<T> {
    type Item = Result<PipeMessage<T>>;

    #[inline]
    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let item = if this.is_terminated { None } else { ready!(this.poll_recv(cx)).transpose() };
        this.is_terminated = !matches!(item, Some(Ok(_)));
        Poll::Ready(item)
    }
}

impl<T: Pod> FusedStream for PipeReader<T> {
    fn is_terminated(&self) -> bool {
        self.is_terminated
    }
}

/// It holds a copy of one item for which the pipe has no room, until it is next flushed or made ready.
impl<T: Pod, M: AsRef<[T]>> Sink<M> for PipeWriter<T> {
    type Error = Error;

    fn poll_ready(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().poll_held(cx)
    }

    fn start_send(self: Pin<&mut Self>, item: M) -> Result<()> {
        let (this, bytes) = (self.get_mut(), bytemuck::cast_slice(item.as_ref()));
        if this.held.is_some() {
            return Err(invalid("a sink must be ready before it is given an item"));
        }
        if this.has_room(bytes.len()) {
            return this.write(bytes);
        }
        this.held = Some(bytes.into());
        Ok(())
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().poll_flushed(cx)
    }

    fn poll_close(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Result<()>> {
        self.get_mut().poll_closed(cx)
    }
}

impl AsyncBufRead for PipeReader<u8> {
    fn poll_fill_buf(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<&[u8]>> {
        let this = self.get_mut();
        while this.partial.is_none() {
            let Some(message) = ready!(this.poll_recv(cx))? else { break };
            // An empty one would pass for the end.
            this.partial = Some(message).filter(|message| !message.is_empty());
        }
        Poll::Ready(Ok(this.partial.as_deref().unwrap_or_default()))
    }

    fn consume(self: Pin<&mut Self>, amount: usize) {
        self.get_mut().partial.take_if(|message| {
            message.skipped += amount.min(message.len());
            message.is_empty()
        });
    }
}

impl AsyncRead for PipeReader<u8> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        if to.remaining() > 0 {
            let bytes = ready!(self.as_mut().poll_fill_buf(cx))?;
            let len = bytes.len().min(to.remaining());
            to.put_slice(&bytes[..len]);
            self.consume(len);
        }
        Poll::Ready(Ok(()))
    }
}

/// Each write is one message, so put a `BufWriter` in front of many small ones.
impl AsyncWrite for PipeWriter<u8> {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let len = bytes.len().min(self.cells.div_ceil(WRITES_PER_RING) * CELL);
        if len > 0 {
            ready!(self.get_mut().poll_send(cx, &bytes[..len]))?;
        }
        Poll::Ready(Ok(len))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_flushed(cx).map_err(Into::into)
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_mut().poll_closed(cx).map_err(Into::into)
    }
}
