//! Safe, async remote memory access.
//!
//! Put, get, atomics, tagged messages and remote allocation start at the call and return futures.
//! A progress task moves them along while the program computes, and sleeps when there is nothing to do.
//!
//! ```
//! use rma_async::{Result, World};
//!
//! async fn rank(world: World) -> Result<()> {
//!     let peer = world.peer(1 - world.rank())?;
//!     let theirs = peer.alloc::<f64>(1 << 16).await?; // the peer's memory
//!     let mut tile = world.buf::<f64>(1 << 16)?; // ours, a plain slice
//!     tile.fill(world.rank() as f64);
//!
//!     let put = theirs.put(0, tile); // under way from this line, while we compute
//!     put.await?;
//!     theirs.deliver(7).await?;
//!
//!     assert_eq!(peer.recv::<f64>(7).await?[0], peer.rank() as f64);
//!     world.close().await
//! }
//!
//! // A real program has one rank per process, from `World::init`.
//! let ranks = World::local(2)?.into_iter().map(rank);
//! futures::executor::block_on(futures::future::try_join_all(ranks))?;
//! # Ok::<(), rma_async::Error>(())
//! ```
//!
//! | to | use |
//! |---|---|
//! | join a job, synchronise, reduce, close | [`World`], [`Builder`] |
//! | send, receive, await a notification | [`Peer`], or [`World`] for any sender |
//! | hold memory | [`Buf`], [`Frozen`] |
//! | let peers reach it | [`Region`], [`Token`] |
//! | put, get, accumulate, and atomics | [`Remote`], [`RemoteBox`], [`Reduction`] |
//! | do that in epochs or under locks, as with MPI | [`window`] |
//! | do that to strided or scattered elements | [`Layout`], [`Selection`] |
//! | do many small ones in few messages | [`Batch`], [`Aggregator`] |
//! | stream messages or bytes to a peer | [`PipeWriter`], [`PipeReader`] |
//! | transfer memory of your own, page by page | [`Pool`], [`Pages`], [`Frozen`] |
//! | take clients, or be one, with no launcher | [`Endpoint`], [`Listener`], [`Address`] |
//! | make typed calls to a peer | [`service`] |
//! | give threads queues of their own | [`LanePolicy`], [`Lane`] |
//! | await or abandon any of them | [`Operation`] |
//! | see what is stuck, done or held | [`Pending`], [`Stats`], [`Resources`] |
//!
//! Elements are [`Pod`]: of any size but zero, and aligned to at most 64 bytes. To derive that for a struct,
//! depend on `bytemuck` with its `derive` feature.
//!
//! The API names types and traits of `bytemuck` 1, `bytes` 1, `serde` 1, `tokio` 1, `futures` 0.3 and
//! `async-trait` 0.1. Its futures need no tokio runtime.
//!
//! The cargo feature `tower` makes clients `tower` services and serves any such service, through `tower-service` 0.3.
//! The feature `metrics` exports the counts of calls and bytes through `metrics` 0.24.

#![warn(missing_debug_implementations, unnameable_types)]

pub mod array;
mod batch;
mod bootstrap;
mod builder;
mod collectives;
mod connection;
mod diagnosis;
mod endpoint;
mod engine;
mod failed;
mod fds;
mod finish;
mod flush;
#[cfg(any(test, fuzzing))]
#[doc(hidden)]
pub mod fuzzing;
mod lane;
mod layout;
mod listener;
mod memory;
mod message;
mod network;
mod notification;
mod operation;
mod peer;
mod pipe;
mod progress;
mod region;
mod remote;

pub mod service;
mod settings;
mod token;
pub mod window;
mod word;
mod world;

pub use batch::{Aggregator, Batch, Replies, Ticket};
pub use builder::{Builder, Simulation};
#[doc(no_inline)]
pub use bytemuck::Pod;
pub use collectives::{CustomReduction, Reducer};
pub use connection::Address;
pub use diagnosis::{Resources, Stats};
pub use endpoint::Endpoint;
pub use engine::alloc::AllocStats;
pub use engine::base::{ByteCounts, CallCounts, OperationKind, PeerAddress, Pending};
pub use failed::Failed;
pub use lane::Lane;
pub use layout::Layout;
pub use listener::Listener;
pub use memory::{Buf, Destination, Frozen, FrozenPages, Pages, Pool, Source};
pub use message::Message;
pub use notification::{Notification, Notifications};
pub use operation::{Operation, Transfer};
pub use peer::Peer;
pub use pipe::{PipeMessage, PipeReader, PipeWriter, Reservation};
pub use region::Region;
pub use remote::{Condition, Part, Remote, RemoteBox, Selection, Signal};
#[doc(inline)]
pub use rma_core::error::{Error, ErrorKind};
pub use settings::{Encryption, Fit, LanePolicy, ProgressMode, ProgressPlace, Transport};
pub use token::Token;
pub use word::{Integer, Reduction, Word};
pub use world::World;

/// A result whose error is an [`Error`] unless another is named.
pub type Result<T, E = Error> = std::result::Result<T, E>;
