//! The settings that have a few values each, and the names of those.

use std::fmt;
use std::str::FromStr;

use rma_core::error::{Error, Result, invalid};
use rma_os::{parse, typed};

/// How ranks reach each other.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Transport {
    /// Shared memory within a host, libfabric where both ends have RDMA hardware, and otherwise TCP.
    /// Naming a [provider](crate::Builder::provider) asks for libfabric between all hosts.
    #[default]
    Auto,
    /// Shared memory alone. A job that spans hosts refuses to start.
    Shm,
    /// libfabric alone, even within a host. If one rank chooses this, all must.
    Fabric,
    /// TCP alone, even within a host. If one rank chooses this, all must.
    Tcp,
}

/// Which TCP traffic is encrypted, with TLS 1.3. It is if either end wants that.
///
/// The secret of the address or of the job authenticates both ends, so there are no certificates.
/// **Traffic over libfabric, and so all RDMA, is never encrypted.**
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Encryption {
    /// A [connection](crate::Endpoint::connect) that leaves the host. The ranks of a job do not encrypt.
    #[default]
    Auto,
    /// All of it, between the ranks of a job too. This endpoint then never uses libfabric.
    On,
    /// None, as long as the other end agrees.
    Off,
}

/// How the progress task waits for work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProgressMode {
    /// Polls for a short while after any activity, then sleeps.
    #[default]
    Adaptive,
    /// Never sleeps: the lowest latency after a pause, for the price of a core.
    Poll,
    /// Never spins, and neither do futures: every wait is a sleep.
    Interrupt,
}

/// Where the progress task runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ProgressPlace {
    /// On a thread of its own, so communication goes on while all of yours compute.
    #[default]
    Thread,
    /// As a task on the tokio runtime that creates the world, which needs I/O and time enabled.
    Runtime,
    /// Nowhere. Call [`Endpoint::progress`](crate::Endpoint::progress) from your scheduler. A
    /// future that is awaited polls for itself, and never sleeps.
    Manual,
}

/// How threads share the queues for one-sided operations over the fabric. A set of those is a
/// [`Lane`](crate::Lane). The heap is shared in any case, so buffers and futures can move between threads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum LanePolicy {
    /// Threads share the libfabric domain and its registrations. One that keeps finding the operations
    /// of another in its way gets a lane, a new one up to a small limit. Past that, threads use the
    /// lane of the core that they are on. The native tcp provider of libfabric 2 locks a whole domain
    /// for each call, so there each lane has its own.
    #[default]
    Scalable,
    /// All threads use one lane.
    Shared,
    /// Each thread gets a lane at its first operation, in a domain of its own.
    Dedicated,
}

/// How [`Peer::alloc`](crate::Peer::alloc) picks among the holes in the memory that it has leased.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Fit {
    /// The first with room, going on from the last allocation.
    #[default]
    Next,
    /// The smallest with room.
    Best,
    /// The largest.
    Worst,
}

pub(super) const TRANSPORTS: [(&str, Transport); 4] = [
    ("auto", Transport::Auto),
    ("shm", Transport::Shm),
    ("tcp", Transport::Tcp),
    ("fabric", Transport::Fabric),
];
pub(super) const ENCRYPTIONS: [(&str, Encryption); 9] = [
    ("auto", Encryption::Auto),
    ("on", Encryption::On),
    ("off", Encryption::Off),
    ("true", Encryption::On),
    ("false", Encryption::Off),
    ("yes", Encryption::On),
    ("no", Encryption::Off),
    ("1", Encryption::On),
    ("0", Encryption::Off),
];
pub(super) const MODES: [(&str, ProgressMode); 3] = [
    ("adaptive", ProgressMode::Adaptive),
    ("poll", ProgressMode::Poll),
    ("interrupt", ProgressMode::Interrupt),
];
pub(super) const PLACES: [(&str, ProgressPlace); 3] = [
    ("thread", ProgressPlace::Thread),
    ("runtime", ProgressPlace::Runtime),
    ("manual", ProgressPlace::Manual),
];

pub(super) const POLICIES: [(&str, LanePolicy); 3] = [
    ("scalable", LanePolicy::Scalable),
    ("shared", LanePolicy::Shared),
    ("dedicated", LanePolicy::Dedicated),
];
pub(super) const FITS: [(&str, Fit); 6] = [
    ("next", Fit::Next),
    ("best", Fit::Best),
    ("worst", Fit::Worst),
    ("next-fit", Fit::Next),
    ("best-fit", Fit::Best),
    ("worst-fit", Fit::Worst),
];

macro_rules! named {
    ($($type:ident, $what:literal: $names:ident;)*) => {$(
        /// The name that its `RMA_*` variable takes.
        impl fmt::Display for $type {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad($names.iter().find(|(_, value)| value == self).expect("each has a name").0)
            }
        }

        /// As its `RMA_*` variable is read: surrounding spaces, quotes and case do not matter.
        impl FromStr for $type {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                parse::choice(typed::trim(text), &$names).map_err(|expected| {
                    invalid(format!("the {} is {text:?}, but must be {expected}", $what))
                })
            }
        }
    )*};
}

named! {
    Transport, "transport": TRANSPORTS;
    Encryption, "encryption": ENCRYPTIONS;
    ProgressMode, "progress mode": MODES;
    ProgressPlace, "progress place": PLACES;
    LanePolicy, "lane policy": POLICIES;
    Fit, "fit": FITS;
}
