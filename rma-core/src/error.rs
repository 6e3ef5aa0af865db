//! The one error type, and the wording of every failure.

use std::fmt;
use std::io;
use std::sync::Arc;

use crate::Rank;
use crate::element::Element;

/// Why an operation failed. The message names the peer, the numbers and the remedy.
///
/// It is cheap to clone, so one failure can reach every waiter. Programs should go by its
/// [`kind`](Self::kind) and [`rank`](Self::rank), for the wording may change.
#[derive(Clone)]
pub struct Error(Arc<Cause>);

/// The class of an [`Error`], for programs that react to it.
///
/// `Limit` and `InvalidInput` are the catch-alls. A later release may give some of their errors a kind of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A peer died, was disconnected, broke the protocol or left without closing.
    PeerLost,
    /// This rank or the peer has closed, or has left the world or window in question.
    Closed,
    /// The region was revoked, or the token never named one at that peer.
    Revoked,
    /// A range or a rank lies outside what it indexes.
    OutOfBounds,
    /// The region may only be read.
    ReadOnly,
    /// The two sides disagree on an element type, a length, a collective, or the types of a call. Or a
    /// rank has cancelled its last collective, and so may be out of step.
    Mismatch,
    /// A heap is at its limit, a pool has too few free pages, or this rank has reached its quota in a peer's heap.
    OutOfMemory,
    /// Too many operations are queued for the peer; await `Peer::ready`.
    QueueFull,
    /// A limit of the system or of this library was reached, or a system call failed.
    Limit,
    /// A setting or an argument cannot be used, such as an address to listen at that is taken.
    InvalidInput,
    /// The job could not be started or joined, or libfabric could not be loaded.
    Bootstrap,
    /// A window was accessed outside the epoch, or the group, that allows it.
    OutsideEpoch,
    /// A window's lock will never be free, because of a holder that is lost, has closed or has panicked.
    /// Or an element cannot be updated, because a disconnected peer is stopped in an accumulate there.
    Poisoned,
    /// Nothing listens at an address, or the listener has refused the connection.
    Refused,
    /// The reader of a pipe has gone, or its writer was dropped without being closed.
    BrokenPipe,
    /// A request or a reply is over the limit on their size.
    TooLarge,
    /// The service has panicked while it handled this call.
    Panicked,
    /// A peer could not do its part of a collective, an epoch, a delivery or a call, for a reason of its own.
    PeerFailed,
    /// The deadline of a call has passed. The service may have done any part of its work.
    TimedOut,
    /// The transfer was cancelled, here or by the sender of its message. Any part of its data may have moved.
    Cancelled,
}

impl Error {
    pub(crate) fn cause(&self) -> &Cause {
        &self.0
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        match *self.0 {
            Cause::Lost { .. } | Cause::Quarantined { .. } => ErrorKind::PeerLost,
            Cause::Aborted | Cause::Retracted { .. } => ErrorKind::Cancelled,
            Cause::Closed
            | Cause::PeerClosed { .. }
            | Cause::Unreceived { .. }
            | Cause::Left { .. }
            | Cause::HungUp { .. }
            | Cause::Inherited
            | Cause::Deaf => ErrorKind::Closed,
            Cause::Revoked { .. } | Cause::ForeignToken { .. } => ErrorKind::Revoked,
            Cause::OutOfBounds { .. }
            | Cause::NoSuchRank { .. }
            | Cause::NoSuchPage { .. }
            | Cause::NoSuchIndex { .. } => ErrorKind::OutOfBounds,
            Cause::ReadOnly { .. } => ErrorKind::ReadOnly,
            Cause::ElementMismatch { .. }
            | Cause::TooLong { .. }
            | Cause::NotOne { .. }
            | Cause::Unequal { .. }
            | Cause::UnequalSets { .. }
            | Cause::Discord { .. }
            | Cause::Unbalanced
            | Cause::OtherPost { .. }
            | Cause::Cancelled { .. }
            | Cause::Unreadable { .. } => ErrorKind::Mismatch,
            Cause::HeapFull { .. }
            | Cause::PeerHeapFull { .. }
            | Cause::OverQuota { .. }
            | Cause::PoolFull { .. }
            | Cause::Overflow { .. } => ErrorKind::OutOfMemory,
            Cause::QueueFull { .. } => ErrorKind::QueueFull,
            Cause::System { .. }
            | Cause::PeerLimit { .. }
            | Cause::TooManyRegions { .. }
            | Cause::TooManyTags { .. }
            | Cause::Limit(_) => ErrorKind::Limit,
            Cause::Invalid(_) => ErrorKind::InvalidInput,
            Cause::Bootstrap(_) | Cause::NoLibfabric(_) => ErrorKind::Bootstrap,
            Cause::EpochEnded | Cause::NotInGroup { .. } => ErrorKind::OutsideEpoch,
            Cause::Poisoned { .. } | Cause::StripePoisoned { .. } => ErrorKind::Poisoned,
            Cause::Refused { .. } => ErrorKind::Refused,
            Cause::BrokenPipe { .. } | Cause::WriterDropped { .. } => ErrorKind::BrokenPipe,
            Cause::TooLarge { .. } => ErrorKind::TooLarge,
            Cause::Expired { .. } | Cause::Unconnected(_) => ErrorKind::TimedOut,
            Cause::Panicked { .. } => ErrorKind::Panicked,
            Cause::PeerFailed { .. } | Cause::Unfinished { .. } | Cause::CallFailed { .. } => {
                ErrorKind::PeerFailed
            }
        }
    }

    /// The peer that this error is about, if it is about one. Errors name a rank by its number in
    /// the whole job, also in a world that was split off, and a connection by the rank that it was given.
    pub fn rank(&self) -> Option<usize> {
        match *self.0 {
            Cause::Lost { rank, .. }
            | Cause::Quarantined { rank, .. }
            | Cause::Retracted { rank }
            | Cause::PeerClosed { rank }
            | Cause::Unreceived { rank }
            | Cause::Left { rank }
            | Cause::NotInGroup { rank }
            | Cause::Poisoned { rank }
            | Cause::Revoked { rank }
            | Cause::ForeignToken { rank }
            | Cause::ReadOnly { rank }
            | Cause::ElementMismatch { rank, .. }
            | Cause::TooLong { rank, .. }
            | Cause::NotOne { rank, .. }
            | Cause::Discord { rank, .. }
            | Cause::OtherPost { rank, .. }
            | Cause::Cancelled { rank }
            | Cause::WriterDropped { rank }
            | Cause::StripePoisoned { rank }
            | Cause::TooManyTags { rank, .. }
            | Cause::Unfinished { rank, .. }
            | Cause::PeerHeapFull { rank, .. }
            | Cause::OverQuota { rank, .. }
            | Cause::HungUp { rank }
            | Cause::BrokenPipe { rank }
            | Cause::TooLarge { rank, .. }
            | Cause::Panicked { rank }
            | Cause::Expired { rank }
            | Cause::Unreadable { rank, .. }
            | Cause::CallFailed { rank, .. }
            | Cause::PeerLimit { rank }
            | Cause::PeerFailed { rank }
            | Cause::QueueFull { rank, .. } => Some(rank as usize),
            _ => None,
        }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

// `main` and `unwrap` print this form, so it carries the whole message.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind(), self.0)
    }
}

impl std::error::Error for Error {}

/// The `io::Error` has the nearest kind, and wraps this error.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::BrokenPipe => io::ErrorKind::BrokenPipe,
            ErrorKind::PeerLost => io::ErrorKind::ConnectionReset,
            ErrorKind::Closed => io::ErrorKind::ConnectionAborted,
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::Refused => io::ErrorKind::ConnectionRefused,
            ErrorKind::OutOfMemory => io::ErrorKind::OutOfMemory,
            ErrorKind::InvalidInput | ErrorKind::OutOfBounds => io::ErrorKind::InvalidInput,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

#[doc(hidden)]
impl From<Cause> for Error {
    #[cold]
    #[inline(never)]
    fn from(cause: Cause) -> Self {
        Self(Arc::new(cause))
    }
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The result of checking what a peer has sent.
pub type Checked<T = ()> = Result<T, Violation>;

#[derive(Debug, thiserror::Error)]
pub enum Cause {
    #[error("rank {rank} is lost: {why}")]
    Lost { rank: Rank, why: String },
    #[error("{why}; it may still reach {what} by RDMA, so that memory is quarantined")]
    Quarantined { rank: Rank, what: String, why: String },
    #[error("the operation was cancelled")]
    Aborted,
    #[error("rank {rank} cancelled this message while it was on its way")]
    Retracted { rank: Rank },
    #[error("there is no page {page} in a pool of {pages}")]
    NoSuchPage { page: usize, pages: usize },
    #[error("index {index} is past the end of a set of {pages} pages")]
    NoSuchIndex { index: usize, pages: usize },
    #[error(
        "cannot take {wanted} pages: {free} of the pool's {pages} are free, and {quarantined} are quarantined"
    )]
    PoolFull { wanted: usize, free: usize, pages: usize, quarantined: usize },
    #[error(
        "the two sets of pages differ in size: the local one has {local} elements, and the remote one {remote}; use `Remote::slice` to aim at a part"
    )]
    UnequalSets { local: usize, remote: usize },
    #[error("this rank has closed")]
    Closed,
    #[error("rank {rank} has closed")]
    PeerClosed { rank: Rank },
    #[error("rank {rank} has closed without receiving a message that was sent to it")]
    Unreceived { rank: Rank },
    #[error("rank {rank} has left this world or window")]
    Left { rank: Rank },
    #[error("this handle has outlived its epoch, its lock or its window")]
    EpochEnded,
    #[error("rank {rank} is not among the targets that this epoch was started for")]
    NotInGroup { rank: Rank },
    #[error(
        "the lock is poisoned: rank {rank} panicked, closed, was lost or was cut off while it held it"
    )]
    Poisoned { rank: Rank },
    #[error(
        "these elements of rank {rank} cannot be updated: it has disconnected a peer that is stopped in an accumulate, and that could undo the update; revoke the region that the peer was using"
    )]
    StripePoisoned { rank: Rank },
    #[error(
        "rank {rank} dropped its last collective without taking the result, so the ranks may be out of step; await every collective, and give a timeout or a `select!` only `&mut future`, or in Python a shield"
    )]
    Cancelled { rank: Rank },
    #[error("rank {rank} {what}, so its data may be incomplete")]
    Unfinished { rank: Rank, what: &'static str },
    #[error(
        "broken pipe: rank {rank} has dropped its writer without closing it, so the stream may be incomplete"
    )]
    WriterDropped { rank: Rank },
    #[error(
        "rank {rank} has left notifications with {limit} tags unawaited, and this one was not sent; call `discard_notifications` there"
    )]
    TooManyTags { rank: Rank, limit: usize },
    #[error("stale handle: rank {rank} has revoked this region, or never exposed it")]
    Revoked { rank: Rank },
    #[error(
        "stale handle: this token comes from another rank or an earlier run, not from rank {rank}"
    )]
    ForeignToken { rank: Rank },
    #[error("{len} elements at offset {offset} do not fit in {limit}")]
    OutOfBounds { offset: usize, len: usize, limit: usize },
    #[error("there is no rank {rank} in a world of {size}")]
    NoSuchRank { rank: usize, size: usize },
    #[error("rank {rank} exposed this memory read-only")]
    ReadOnly { rank: Rank },
    #[error("the elements of rank {rank} are {theirs}, but {ours} were asked for")]
    ElementMismatch { rank: Rank, theirs: Element, ours: Element },
    #[error(
        "the message from rank {rank} has {len} elements and the buffer only {room}; it stays queued"
    )]
    TooLong { rank: Rank, len: usize, room: usize },
    #[error("the message from rank {rank} has {len} elements, not one; it stays queued")]
    NotOne { rank: Rank, len: usize },
    #[error("the local side has {local} elements, but the remote side has {remote}")]
    Unequal { local: usize, remote: usize },
    #[error("the ranks disagree on a collective: rank {rank} {why}")]
    Discord { rank: Rank, why: String },
    #[error(
        "the ranks disagree on an alltoall_uneven: the count that one sends to another is not the count that the other expects"
    )]
    Unbalanced,
    #[error("rank {rank} has posted {has_posted} for this epoch; reach it with `Access::{call}`")]
    OtherPost { rank: Rank, has_posted: &'static str, call: &'static str },
    #[error("rank {rank} cannot do its part of this collective or epoch; its own error says why")]
    PeerFailed { rank: Rank },
    #[error(
        "cannot allocate {wanted} bytes: the heap holds {used} and its limit is {limit}; raise RMA_HEAP_LIMIT"
    )]
    HeapFull { wanted: usize, used: usize, limit: usize },
    #[error(
        "rank {rank} cannot allocate {wanted} bytes: its heap's limit is {limit}; raise RMA_HEAP_LIMIT there"
    )]
    PeerHeapFull { rank: Rank, wanted: usize, limit: u64 },
    #[error("{len} elements of {size} bytes overflow the address space")]
    Overflow { len: usize, size: usize },
    #[error(
        "{limit} operations are already queued for rank {rank}; await `Peer::ready` or raise RMA_QUEUE_LIMIT"
    )]
    QueueFull { rank: Rank, limit: usize },
    #[error("cannot {action}: {source}{}", remedy(source))]
    System { action: String, source: io::Error },
    #[error(
        "rank {rank} has reached a limit of its system; check `ulimit -n`, `ulimit -v` and `ulimit -l` there"
    )]
    PeerLimit { rank: Rank },
    #[error(
        "this rank already exposes {limit} regions, leases and large messages, which is the limit"
    )]
    TooManyRegions { limit: usize },
    #[error("cannot connect to {address}: {why}")]
    Refused { address: String, why: String },
    #[error("the connection to rank {rank} has been closed")]
    HungUp { rank: Rank },
    #[error("the listener has been dropped")]
    Deaf,
    #[error("this endpoint belongs to the process that forked this one; make a new one here")]
    Inherited,
    #[error(
        "rank {rank} cannot allocate {wanted} bytes: our quota there is {quota}; raise RMA_PEER_QUOTA there"
    )]
    OverQuota { rank: Rank, wanted: usize, quota: u64 },
    #[error("broken pipe: rank {rank} has dropped its reader")]
    BrokenPipe { rank: Rank },
    #[error(
        "the {what} has {len} bytes, and the limit for calls to rank {rank} is {limit}; move bulk data by RMA, or raise RMA_CALL_LIMIT on both sides"
    )]
    TooLarge { rank: Rank, what: &'static str, len: u64, limit: u64 },
    #[error("the call has failed at rank {rank}: {why}")]
    CallFailed { rank: Rank, why: String },
    #[error("the deadline of the call to rank {rank} has passed")]
    Expired { rank: Rank },
    #[error("the deadline of the call has passed before it could be sent: {0}")]
    Unconnected(String),
    #[error("the service at rank {rank} has panicked in this call; its log says why")]
    Panicked { rank: Rank },
    #[error("the call to rank {rank} and its service disagree on the type of the {what}: {why}")]
    Unreadable { rank: Rank, what: &'static str, why: String },
    #[error("{0}")]
    Limit(String),
    #[error("{0}")]
    Invalid(String),
    #[error("cannot start the job: {0}")]
    Bootstrap(String),
    #[error("libfabric cannot be loaded: {0}")]
    NoLibfabric(String),
}

pub fn lost(rank: Rank, why: impl Into<String>) -> Error {
    Cause::Lost { rank, why: why.into() }.into()
}

/// The error of a loss, with word of the buffer or the `pages` that the lost `rank` may still reach.
pub fn quarantined(rank: Rank, pages: Option<usize>, loss: &Error) -> Error {
    let what = pages.map_or("the buffer".into(), |pages| format!("{pages} pages"));
    Cause::Quarantined { rank, what, why: loss.to_string() }.into()
}

pub fn is_quarantine(error: &Error) -> bool {
    matches!(error.cause(), Cause::Quarantined { .. })
}

/// A failed system call. `action` completes "cannot ...".
pub fn system(action: impl Into<String>, source: impl Into<io::Error>) -> Error {
    Cause::System { action: action.into(), source: source.into() }.into()
}

pub fn invalid(message: impl Into<String>) -> Error {
    Cause::Invalid(message.into()).into()
}

fn remedy(error: &io::Error) -> &'static str {
    // These numbers are the same on x86-64 and aarch64.
    const EAGAIN: i32 = 11;
    const ENOMEM: i32 = 12;
    const EMFILE: i32 = 24;
    const EFBIG: i32 = 27;
    const ENOSPC: i32 = 28;
    const ETOOMANYREFS: i32 = 109;
    match error.raw_os_error() {
        Some(EMFILE | ETOOMANYREFS) => "; raise `ulimit -n`",
        Some(ENOMEM) => "; raise `ulimit -v`, or free memory",
        Some(ENOSPC) => "; the host or the cgroup is out of memory",
        Some(EFBIG) => "; raise `ulimit -f`",
        Some(EAGAIN) => "; check `ulimit -u` and `ulimit -l`",
        _ => "",
    }
}

/// A protocol violation: something that no correct peer does. The peer is disconnected for it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Violation(pub &'static str);

impl Violation {
    /// The error with which `peer` is lost for this violation.
    pub fn by(self, peer: Rank) -> Error {
        lost(peer, format!("it broke the protocol: {}", self.0))
    }
}

/// Checks that `len` items from `offset` lie within `limit`.
#[inline(always)]
pub fn within(limit: usize, offset: usize, len: usize) -> Result<()> {
    match offset.checked_add(len) {
        Some(end) if end <= limit => Ok(()),
        _ => Err(Cause::OutOfBounds { offset, len, limit }.into()),
    }
}
