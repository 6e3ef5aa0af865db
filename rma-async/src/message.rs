//! [`Message`], and the receives that give one.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::Poll;
use std::{fmt, slice};

use bytemuck::Pod;
use rma_core::element::Element;
use rma_core::matching::Pattern;

use crate::engine::driver::Driver;
use crate::engine::message::{Accepts, Arrival};
use crate::finish::{self, Wait};
use crate::memory::{Buf, Destination, into_raw};
use crate::progress::Handle;
use crate::{Failed, Operation};

/// A message that has been received into a buffer. It derefs to the elements that were sent.
pub struct Message<B> {
    buffer: B,
    len: usize,
    source: usize,
    tag: u64,
}

impl<B> Message<B> {
    /// The rank that sent it.
    pub fn source(&self) -> usize {
        self.source
    }

    /// The tag that it was sent with.
    pub fn tag(&self) -> u64 {
        self.tag
    }

    /// The number of elements that were sent.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether no elements were sent.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The buffer. One that was passed to `recv_into` comes back whole, with the message at its start.
    pub fn into_buffer(self) -> B {
        self.buffer
    }
}

impl<T: Pod> Deref for Message<Buf<T>> {
    type Target = [T];

    #[inline]
    fn deref(&self) -> &[T] {
        &self.buffer[..self.len]
    }
}

impl<T: Pod> DerefMut for Message<Buf<T>> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.buffer[..self.len]
    }
}

impl<T: Pod> AsRef<[T]> for Message<Buf<T>> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for Message<Buf<T>> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<'a, T: Pod> IntoIterator for &'a Message<Buf<T>> {
    type Item = &'a T;

    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T: Pod> IntoIterator for &'a mut Message<Buf<T>> {
    type Item = &'a mut T;

    type IntoIter = slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

impl<B> fmt::Debug for Message<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Message")
            .field("source", &self.source)
            .field("tag", &self.tag)
            .field("len", &self.len)
            .finish()
    }
}

#[inline(always)]
fn received<B: Destination>(wait: Wait<'_, '_>) -> Poll<Result<Message<B>, Failed<B>>> {
    wait.then(
        #[inline(always)]
        |outcome, handle| {
            let (Arrival { source, tag, len }, buffer) = finish::with_buffer(outcome)?;
            Ok(Message {
                buffer,
                len: len / size_of::<B::Element>(),
                source: handle.place_of(source),
                tag,
            })
        },
    )
}

pub(crate) fn recv<T: Pod>(handle: &Arc<Handle>, pattern: Pattern) -> Operation<Message<Buf<T>>> {
    let element = Element::of::<T>();
    Operation::start(
        handle,
        |driver| driver.messages().start_receive(pattern, element, Accepts::Any, None),
        |wait| received(wait).map_err(Into::into),
    )
}

pub(crate) fn recv_value<T: Pod>(handle: &Arc<Handle>, pattern: Pattern) -> Operation<T> {
    let element = Element::of::<T>();

    Operation::start(
        handle,
        |driver| driver.messages().start_receive(pattern, element, Accepts::One, None),
        finish::value,
    )
}

#[inline]
pub(crate) fn recv_into<B: Destination>(
    handle: &Arc<Handle>,
    pattern: Pattern,
    buffer: B,
) -> Operation<Message<B>, Failed<B>> {
    let (element, raw) = (Element::of::<B::Element>(), into_raw(buffer));
    let room = raw.len();
    let start = |driver: &mut Driver| {
        let id =
            driver.messages().start_receive(pattern, element, Accepts::AtMost(room), Some(raw));
        // Nobody may be polling when a large message comes, and its copy should start at once.
        if room >= driver.base.settings.offload_threshold && driver.messages().is_posted(id) {
            driver.ask_for_interrupt();
        }
        id
    };
    Operation::start(handle, start, received)
}
