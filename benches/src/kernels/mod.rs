//! The kernels. Rank 0 is the origin, and its figure is the one reported.

mod alloc;
mod bulk;
mod busy;
mod calls;
mod collectives;
mod file;
mod flag;
mod idle;
mod many;
mod memcpy;
mod one_sided;
mod overlap;
mod pages;
mod paused;
mod pipe;
pub mod rate;
mod round_trip;
mod sort;
mod stencil;
mod sync;
mod tiles;
mod transpose;

use std::fmt;
use std::time::Duration;

use clap::ValueEnum;
use rma_async::{Buf, Endpoint, Peer, Pod, Region, Remote, World};

use crate::figure::Figure;
use crate::{Result, singly, threads, traces};
use calls::Load;
use collectives::Collective;
use many::Crowd;

const TOKEN: u64 = 1;
const DATA: u64 = 2;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Kernel {
    /// Adding the transpose of a matrix of order SIZE to another
    Transpose,
    /// One step of a bucket sort, with SIZE keys on each rank
    Sort,
    /// One step of a stencil on a cube of side SIZE, whose halos are strided
    StencilZ,
    /// A product of matrices of 4 by 4 tiles of side SIZE, which a shared counter deals out
    Tiles,
    /// A round trip of a signal, for which each rank waits on a word of its own
    Flag,
    /// A barrier
    Barrier,
    /// Filling SIZE bytes of doubles, summing them over the ranks, and reading the sums
    Allreduce,
    /// The same with a broadcast, whose root changes each time
    Broadcast,
    /// The same with an allgather of SIZE bytes from each rank
    Allgather,
    /// The same with an alltoall of SIZE bytes for each rank
    Alltoall,
    /// An awaited put
    PutLat,
    /// An awaited get
    GetLat,
    /// One of 64 puts that are awaited together, in a batch up to 1 KiB
    PutRate,
    /// The same with a future for each, which leaves the rest to automatic coalescing
    PutRateUnbatched,
    /// One of 64 gets that are awaited together, in a batch up to 1 KiB
    GetRate,
    /// An awaited put of 1,024 blocks, which lie twice their size apart at the target
    PutStrided,
    /// An awaited sum of doubles into the target
    Accumulate,
    /// Puts from 1 to 16 threads under each policy for lanes, with a line for each
    Threads,
    /// An awaited 64-bit fetch-and-add
    FetchAdd,
    /// Half a round trip of a put that the target awaits
    Notify,
    /// Half a round trip of send and receive
    Pingpong,
    /// The end of an empty fence epoch, and the start of the next
    Fence,
    /// Both ranks post, start, put, complete and wait
    Pscw,
    /// An exclusive lock, a put and the unlock
    Lock,
    /// Allocating at the peer and freeing, from a lease that is held
    Alloc,
    /// Allocating at the peer and keeping it, with a new lease for each megabyte
    AllocCold,
    /// Traces of allocations of up to that size under each fit, with a line for each
    AllocTrace,
    /// One message of a stream through a pipe with room for 64
    PipeRate,
    /// A typed call over a connection, with SIZE bytes each way
    CallLat,
    /// One of such calls, when 64 tasks make them on one connection
    CallRate,
    /// One such call in each pause, and the share of a core that the server uses
    CallPaced,
    /// A get of 1,024 random pages of SIZE between two pools, with their exposing and revoking
    PagesGet,
    /// The same as a put
    PagesPut,
    /// A get of a random range of a mapped file that is larger than the heap's limit
    FileGet,
    /// The same ranges through a plain tokio socket, to compare with
    FileSocket,
    /// One of SIZE puts that are in flight together
    ManyPuts,
    /// One of SIZE posted receives, whose messages come in the reverse order
    ManyReceives,
    /// One of SIZE waiting sends, which are received in the reverse order
    ManySends,
    /// One of SIZE regions, each exposed, attached, written and revoked
    ManyRegions,
    /// How much of a put hides behind computation
    OverlapPut,
    /// How much of a receive hides behind computation
    OverlapRecv,
    /// An awaited get from a rank that computes
    BusyTarget,
    /// The share of a core used while waiting a second for a message
    IdleCpu,
    /// A round trip after each pause, and the share of a core used by the rank that waits for it
    Paused,
    /// A copy within one rank, to compare with
    Memcpy,
}

/// What the command line says beside the kernel and the size.
#[derive(Clone, Copy)]
pub struct Options {
    pub percentiles: bool,
    pub pause: Duration,
}

impl Kernel {
    async fn crowd(self, world: &World, crowd: Crowd, size: usize) -> Result<Vec<String>> {
        let (ns, bytes) = many::measure(world, crowd, size).await?;
        Ok(vec![format!(
            r#"{{"kernel":"{self}","size":{size},"value":{ns:.2},"unit":"ns","bytes":{bytes:.0}}}"#
        )])
    }

    /// Whether it repeats one step that can be timed alone. A pipe's step would include a flush.
    pub fn has_percentiles(self) -> bool {
        use Kernel::*;
        matches!(
            self,
            PutLat | GetLat | PutRate | PutRateUnbatched | GetRate | PutStrided | Accumulate
        ) || matches!(
            self,
            FetchAdd | Notify | Pingpong | Fence | Pscw | Lock | Alloc | Memcpy | Paused
        ) || matches!(self, Barrier | Allreduce | Broadcast | Allgather | Alltoall)
            || matches!(self, Transpose | Sort | StencilZ | Tiles | Flag)
            || self.is_call()
    }

    pub fn is_call(self) -> bool {
        matches!(self, Self::CallLat | Self::CallRate | Self::CallPaced)
    }

    /// Whether it makes endpoints of its own, whose progress threads would inherit a pinned core.
    pub fn is_over_a_connection(self) -> bool {
        use Kernel::*;
        self.is_call() || matches!(self, PagesGet | PagesPut | FileGet | FileSocket)
    }

    /// Gives the lines of JSON that rank 0 prints.
    pub async fn measure(
        self,
        world: &World,
        size: usize,
        options: Options,
    ) -> Result<Vec<String>> {
        match self {
            Self::Threads => {
                let world = world.clone();
                tokio::task::spawn_blocking(move || threads::measure(&world, size)).await?
            }
            Self::AllocTrace => traces::measure(world, size).await,
            Self::ManyPuts => self.crowd(world, Crowd::Puts, size).await,
            Self::ManyReceives => self.crowd(world, Crowd::Receives, size).await,
            Self::ManySends => self.crowd(world, Crowd::Sends, size).await,
            Self::ManyRegions => self.crowd(world, Crowd::Regions, size).await,
            _ => {
                let figure = self.figure(world, size, options);
                let figure = singly::IS_WANTED.scope(options.percentiles, figure).await?;
                Ok(vec![format!(r#"{{"kernel":"{self}","size":{size},{figure}}}"#)])
            }
        }
    }

    /// Runs one of the kernels that give a single figure.
    pub async fn figure(self, world: &World, size: usize, options: Options) -> Result<Figure> {
        match self {
            Self::Transpose => transpose::measure(world, size).await,
            Self::Sort => sort::measure(world, size).await,
            Self::StencilZ => stencil::measure(world, size).await,
            Self::Tiles => tiles::measure(world, size).await,
            Self::Flag => flag::measure(world).await,
            Self::Barrier => collectives::measure(world, Collective::Barrier, size).await,
            Self::Allreduce => collectives::measure(world, Collective::Allreduce, size).await,
            Self::Broadcast => collectives::measure(world, Collective::Broadcast, size).await,
            Self::Allgather => collectives::measure(world, Collective::Allgather, size).await,
            Self::Alltoall => collectives::measure(world, Collective::Alltoall, size).await,
            Self::PipeRate => pipe::rate(world, size).await,
            Self::CallLat => calls::measure(world, Load::Tasks(1), size).await,
            Self::CallRate => calls::measure(world, Load::Tasks(64), size).await,
            Self::CallPaced => calls::measure(world, Load::Paced(options.pause), size).await,
            Self::PagesGet => pages::measure(world, false, size).await,
            Self::PagesPut => pages::measure(world, true, size).await,
            Self::FileGet => file::get(world, size).await,
            Self::FileSocket => file::socket(world, size).await,
            Self::PutRate => rate::put(world, size, true).await,
            Self::PutRateUnbatched => rate::put(world, size, false).await,
            Self::GetRate => rate::get(world, size).await,
            Self::PutStrided => bulk::put_strided(world, size).await,
            Self::Accumulate => bulk::accumulate(world, size).await,
            Self::PutLat => one_sided::put(world, size).await,
            Self::GetLat => one_sided::get(world, size).await,
            Self::FetchAdd => one_sided::fetch_add(world).await,
            Self::Notify => round_trip::notify(world, size).await,
            Self::Pingpong => round_trip::pingpong(world, size).await,
            Self::Fence => sync::fence(world, size).await,
            Self::Pscw => sync::pscw(world, size).await,
            Self::Lock => sync::lock(world, size).await,
            Self::Alloc => alloc::warm(world, size).await,
            Self::AllocCold => alloc::cold(world, size).await,
            Self::OverlapPut => overlap::put(world, size).await,
            Self::OverlapRecv => overlap::recv(world, size).await,
            Self::BusyTarget => busy::target(world, size).await,
            Self::IdleCpu => idle::cpu(world, size).await,
            Self::Paused => paused::round_trip(world, size, options.pause).await,
            Self::Memcpy => memcpy::copy(world, size).await,
            Self::Threads
            | Self::AllocTrace
            | Self::ManyPuts
            | Self::ManyReceives
            | Self::ManySends
            | Self::ManyRegions => Err(format!("{self} gives no single figure").into()),
        }
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.to_possible_value().ok_or(fmt::Error)?.get_name())
    }
}

/// Each rank exposes `buffer`, and attaches the other's.
async fn exchange<T: Pod>(world: &World, buffer: Buf<T>) -> Result<(Region<Buf<T>>, Remote<T>)> {
    let (peer, ours) = (world.peer(1 - world.rank())?, world.expose(buffer)?);
    peer.send_value(TOKEN, ours.grant(&peer)?).await?;
    let theirs = peer.attach(peer.recv_value(TOKEN).await?).await?;
    Ok((ours, theirs))
}

/// Connects rank 0's `endpoint` to that of rank 1.
async fn connect(world: &World, endpoint: &Endpoint) -> Result<Peer> {
    let other = world.peer(1 - world.rank())?;
    if world.rank() == 0 {
        let address = str::from_utf8(&other.recv::<u8>(TOKEN).await?)?.parse()?;
        return Ok(endpoint.connect(&address).await?);
    }
    let listener = endpoint.listen("127.0.0.1:0")?;
    other.send_slice(TOKEN, listener.address().to_string().as_bytes()).await?;
    Ok(listener.accept().await?)
}

/// A loop hands its buffer to each operation, so between runs it keeps it in an `Option`.
fn take<T>(buffer: &mut Option<T>) -> Result<T> {
    buffer.take().ok_or_else(|| "an earlier operation failed".into())
}
