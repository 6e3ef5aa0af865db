//! Notifications, which puts and gets carry or which go by themselves.

use std::fmt;
use std::ops::{Bound, RangeBounds};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures::stream::{FusedStream, Stream};
use rma_core::Rank;
use rma_core::error::{ErrorKind, Result};
use rma_core::matching::{Pattern, Tag};

use crate::Operation;
use crate::engine::message::Arrival;
use crate::finish::{self};
use crate::memory::Raw;
use crate::operation::Entry;
use crate::progress::Handle;

/// Word that the data of a [`put_notify`](crate::Remote::put_notify) has landed here, that the
/// data of a [`get_notify`](crate::Remote::get_notify) has been read, or that a peer has called [`notify`](crate::Peer::notify).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Notification {
    source: usize,
    tag: u64,
}

impl Notification {
    /// The rank that sent it.
    pub fn source(&self) -> usize {
        self.source
    }

    /// The tag that it gave.
    pub fn tag(&self) -> u64 {
        self.tag
    }
}

/// Starts a notification that could not go at once. It gives back the `buffer` of the transfer that it follows.
pub(crate) fn enter(handle: &Arc<Handle>, peer: Rank, buffer: Option<Raw>, tag: Tag) -> Entry {
    Entry::start(handle, |driver| {
        // Credit may have come back unseen, since notifications that go at once do not poll.
        if driver.rma().lacks_notice_credit(peer) {
            driver.turn();
        }
        driver.rma().start_notice(peer, buffer, tag)
    })
}

#[inline]
pub(crate) fn one(handle: &Arc<Handle>, pattern: Pattern) -> Operation<Notification> {
    Operation::start(
        handle,
        |driver| driver.messages().start_notified(pattern, 1),
        |wait| {
            wait.map(|Arrival { source, tag, .. }, handle| Notification {
                source: handle.place_of(source),
                tag,
            })
        },
    )
}

pub(crate) fn many(handle: &Arc<Handle>, pattern: Pattern, count: usize) -> Operation<()> {
    Operation::start(
        handle,
        |driver| driver.messages().start_notified(pattern, count as u64),
        finish::done,
    )
}

pub(crate) fn discard(handle: &Handle, source: Option<Rank>, tags: impl RangeBounds<u64>) -> u64 {
    let first = match tags.start_bound() {
        Bound::Included(&first) => Some(first),
        Bound::Excluded(&before) => before.checked_add(1),
        Bound::Unbounded => Some(0),
    };
    let last = match tags.end_bound() {
        Bound::Included(&last) => Some(last),
        Bound::Excluded(&end) => end.checked_sub(1),
        Bound::Unbounded => Some(u64::MAX),
    };
    let tags = first.zip(last).filter(|(first, last)| first <= last);
    tags.map_or(0, |(first, last)| {
        handle.lock().messages().forget_notices(source, Some(handle.context), first..=last)
    })
}

/// A stream of the notifications with one tag.
///
/// It ends when no more can come: this rank has closed, or every rank that it listens to has closed
/// or is lost. Each loss is yielded as an error first.
///
/// # Cancel safety
///
/// A notification is taken only as it is yielded, so dropping this loses none.
#[must_use = "streams do nothing unless polled"]
pub struct Notifications {
    /// `None` once it has ended.
    handle: Option<Arc<Handle>>,
    pattern: Pattern,
    next: Option<Operation<Notification>>,
}

impl Notifications {
    pub(crate) fn new(handle: &Arc<Handle>, pattern: Pattern) -> Self {
        Self { handle: Some(handle.clone()), pattern, next: None }
    }
}

impl Stream for Notifications {
    type Item = Result<Notification>;

    fn poll_next(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        let Some(handle) = &this.handle else { return Poll::Ready(None) };
        let result =
            ready!(Pin::new(this.next.get_or_insert_with(|| one(handle, this.pattern))).poll(cx));
        this.next = None;
        let Err(error) = &result else { return Poll::Ready(Some(result)) };
        let is_closed = error.kind() == ErrorKind::Closed;
        if is_closed
            || this.pattern.source().is_some()
            || handle.lock().groups().has_reported_all(this.pattern.tag.world)
        {
            this.handle = None;
        }
        Poll::Ready(Some(result).filter(|_| !is_closed))
    }
}

impl FusedStream for Notifications {
    fn is_terminated(&self) -> bool {
        self.handle.is_none()
    }
}

impl fmt::Debug for Notifications {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut out = f.debug_struct("Notifications");
        if let Some(handle) = &self.handle {
            out.field("source", &self.pattern.source().map(|source| handle.place_of(source)));
        }
        out.field("tag", &self.pattern.tag.value).finish_non_exhaustive()
    }
}
