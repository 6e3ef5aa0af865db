//! [`Pending`] and [`OperationKind`].

use std::fmt;
use std::time::Duration;

use rma_core::Rank;

/// Texts for [`Pending::waits_for`] that several services share.
pub(crate) const ANSWER: &str = "the peer's answer";
pub(crate) const TRANSPORT: &str = "room in the transport";
pub(crate) const EARLIER_OPERATIONS: &str = "earlier operations to end";

/// An unfinished operation, from [`Endpoint::pending`](crate::Endpoint::pending). It prints as one line, for people to read.
#[derive(Clone, Debug)]
pub struct Pending {
    pub(crate) kind: OperationKind,
    pub(crate) peer: Option<Rank>,
    pub(crate) tag: Option<u64>,
    pub(crate) size: usize,
    pub(crate) age: Duration,
    pub(crate) waits_for: &'static str,
}

macro_rules! kinds {
    ($($(#[$doc:meta])* $kind:ident $name:literal)*) => {
        /// The kind of a [`Pending`] operation.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum OperationKind { $($(#[$doc])* $kind),* }

        impl fmt::Display for OperationKind {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(match self { $(Self::$kind => $name),* })
            }
        }
    };
}

kinds! {
    /// A put.
    Put "put"
    /// A get.
    Get "get"
    /// An accumulate, whether or not it fetches.
    Accumulate "accumulate"
    /// An atomic on one element.
    Atomic "atomic"
    /// A batch, or an aggregator's operations on one peer.
    Batch "batch"
    /// A notification by itself, or that of a put or get whose data has been transferred.
    Notify "notify"
    /// A wait for notifications.
    Notified "notified"
    /// A wait for a word to meet a condition.
    WaitUntil "wait-until"
    /// A send.
    Send "send"
    /// A receive.
    Receive "receive"
    /// An attach, or a window's first use of a target.
    Attach "attach"
    /// A remote allocation.
    Alloc "alloc"
    /// The delivery of a box.
    Deliver "deliver"
    /// The revocation of a region.
    Revoke "revoke"
    /// A flush.
    Flush "flush"
    /// A barrier, a split or another collective of a world.
    Collective "collective"
    /// Making or freeing a window.
    Window "window"
    /// The start or end of an epoch, or an unlock.
    Epoch "epoch"
    /// A request for a lock.
    Lock "lock"
    /// Opening, reading or writing a pipe.
    Pipe "pipe"
    /// A message of a typed call, on either side.
    Call "call"
    /// A server's wait for its client's next call.
    Serve "serve"
    /// Making a connection.
    Connect "connect"
    /// A wait for a client.
    Accept "accept"
    /// A wait for room in a peer's queue.
    Ready "ready"
    /// A wait for a peer to close.
    Closed "closed"
    /// Closing a world, an endpoint or a connection.
    Close "close"
}

impl Pending {
    /// The kind of the operation.
    pub fn kind(&self) -> OperationKind {
        self.kind
    }

    /// The [rank in the job](crate::Peer::rank_in_job) that the operation targets or waits for. If it waits for
    /// several ranks, this is one of them. `None` if it accepts any rank.
    pub fn rank(&self) -> Option<usize> {
        self.peer.map(|peer| peer as usize)
    }

    /// The tag of the operation's message or notification.
    pub fn tag(&self) -> Option<u64> {
        self.tag
    }

    /// The operation's size in bytes. For a receive that has no message yet, the size of its buffer, if it has one.
    pub fn bytes(&self) -> usize {
        self.size
    }

    /// The time since the operation started, to within 10 ms.
    pub fn age(&self) -> Duration {
        self.age
    }

    /// What has to happen next, such as "the peer to receive it". The text is for people to read, and may change.
    pub fn waits_for(&self) -> &str {
        self.waits_for
    }
}

impl fmt::Display for Pending {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.kind)?;
        self.peer.map_or(Ok(()), |peer| write!(f, ", rank {peer}"))?;
        self.tag.map_or(Ok(()), |tag| write!(f, ", tag {tag}"))?;
        if self.size > 0 {
            write!(f, ", {} bytes", self.size)?;
        }
        write!(f, ", {:.2} s old: waits for {}", self.age.as_secs_f64(), self.waits_for)
    }
}
