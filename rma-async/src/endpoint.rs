//! [`Endpoint`].

use std::fmt;
use std::sync::Arc;

use bytemuck::Pod;
use rma_core::Rank;
use rma_core::element::Element;

use crate::finish::{self};
use crate::memory::{Fill, bytes_of};
use crate::progress::Handle;
use crate::{
    Address, Buf, Builder, Failed, Lane, Listener, Operation, Peer, Pending, Pool, Region,
    Resources, Result, Source, Stats, connection,
};

/// Transports, a heap and progress: those behind a [`World`](crate::World), or [some of its own](Self::new).
///
/// Either kind can [`listen`](Self::listen) and [`connect`](Self::connect), with no launcher. It is cheap to
/// clone, and lives until every handle and future that came from it has been dropped. [`Listener`] has an example.
#[derive(Clone)]
pub struct Endpoint {
    pub(crate) handle: Arc<Handle>,
}

impl Endpoint {
    /// Settings for an endpoint, which [`Builder::endpoint`] then makes.
    pub fn builder() -> Builder {
        Builder::default()
    }

    /// An endpoint that is in no job, with default settings. See [`Builder::endpoint`].
    pub fn new() -> Result<Self> {
        Self::builder().endpoint()
    }

    /// Starts to take connections at `HOST:PORT`, where port 0 picks a free one. This blocks while it
    /// resolves a name, and with [`Transport::Fabric`](crate::Transport::Fabric) while it loads libfabric.
    ///
    /// The listener makes up a secret. Pass a whole [`Address`] as text to keep an earlier one, so that
    /// clients find a server again that has restarted.
    ///
    /// # Errors
    ///
    /// If `at` is malformed or in use, or this endpoint has closed or is simulated.
    pub fn listen(&self, at: &str) -> Result<Listener> {
        connection::Listening::open(self.handle.job(), at).map(Listener)
    }

    /// Connects to a [`Listener`]: over shared memory if that is of the same user on this host, and
    /// otherwise over TCP or RDMA, as the two [`Transport`](crate::Transport) settings say. A TCP connection that
    /// leaves the host is [encrypted](crate::Encryption) by default.
    ///
    /// It fails with [`Refused`](crate::ErrorKind::Refused) if nothing listens, the secret is wrong, or there is no
    /// answer within the [peer timeout](Builder::peer_timeout), and with [`Limit`](crate::ErrorKind::Limit) if the listener is full.
    ///
    /// # Cancel safety
    ///
    /// The connection is closed. The listener may still accept it.
    pub fn connect(&self, address: &Address) -> Operation<Peer> {
        connection::connect(self.handle.job(), address, |wait| {
            wait.map(|(), handle| Peer::of_connection(handle.clone()))
        })
    }

    /// Stops accepting, [closes](Peer::close) every connection in good order, and shuts down. For the
    /// endpoint of a job, it is the [`close`](crate::World::close) of the whole job's world.
    ///
    /// It fails with the error of any dropped operation that nothing has reported, also on connections that
    /// have been dropped, though not on those that this side has [disconnected](Peer::disconnect). Apart from
    /// that, a connection that is lost is no error.
    ///
    /// # Cancel safety
    ///
    /// Closing goes on only while some other handle to this endpoint is alive.
    pub fn close(self) -> Operation<()> {
        self.handle.send_held(0..=Rank::MAX);
        Operation::start(self.handle.job(), |driver| driver.shutdown().start_close(), finish::done)
    }

    /// Allocates `len` zeroed elements.
    ///
    /// # Errors
    ///
    /// If the heap is at its [limit](Builder::heap_limit), or the system at one of its own.
    pub fn buf<T: Pod>(&self, len: usize) -> Result<Buf<T>> {
        // Checks the element type's size and alignment at compile time.
        Element::of::<T>();
        self.handle.heap.allocate(bytes_of::<T>(len)?, Fill::Zeros).map(Buf::new)
    }

    /// Allocates a copy of `data`.
    ///
    /// # Errors
    ///
    /// As for [`buf`](Self::buf).
    pub fn buf_from<T: Pod>(&self, data: &[T]) -> Result<Buf<T>> {
        Element::of::<T>();
        self.handle.heap.copy_of(bytemuck::cast_slice(data)).map(Buf::new)
    }

    /// Divides `memory` into pages of `page_len` elements, with no copy. It can be a `Vec`, a mapped
    /// file, huge pages, a [`Buf`], or any other owner of a slice. [`Pool`] has an example.
    ///
    /// Over RDMA the whole pool is pinned at its first use. An owner that unmaps memory must do so through libc, as `memmap2`
    /// does, because registration caches do not see a raw system call.
    ///
    /// # Errors
    ///
    /// If `memory` is not one or more whole pages.
    pub fn pool<T: Pod, M>(&self, memory: M, page_len: usize) -> Result<Pool<T>, Failed<M>>
    where
        M: AsMut<[T]> + Send + 'static,
    {
        Pool::of_owner(memory, page_len).map_err(|(error, memory)| Failed::new(error, Some(memory)))
    }

    /// As [`pool`](Self::pool), for `len` elements from `start` that something else owns.
    ///
    /// `owner` is dropped once no set, transfer or peer can touch the elements, and never if pages are
    /// [quarantined](Pool::quarantined). Pass a value that keeps the memory alive, or that frees it as it is dropped.
    ///
    /// # Safety
    ///
    /// Until `owner` is dropped, the elements must be initialised, readable and writable, and must stay where they are.
    /// Other code may access a page only while it is free, or while the program holds its set and no slice of that is in use.
    /// It may only read a page that is frozen.
    ///
    /// # Errors
    ///
    /// As for [`pool`](Self::pool), and if `start` is null or misaligned. `owner` is then dropped.
    #[allow(unsafe_code)]
    pub unsafe fn pool_from_raw_parts<T: Pod>(
        &self,
        start: *mut T,
        len: usize,
        page_len: usize,
        owner: impl Send + 'static,
    ) -> Result<Pool<T>> {
        // SAFETY: the caller's promise is passed on.
        unsafe { Pool::from_raw_parts(start, len, page_len, owner) }
    }

    /// Lets every peer that is told its token reach `buffer`: to read and write a [`Buf`] or [`Pages`](crate::Pages), or to read
    /// what is frozen. They can for as long as the [`Region`] is kept.
    ///
    /// # Errors
    ///
    /// If this endpoint has closed, or has 1,048,576 regions already.
    pub fn expose<B: Source>(&self, buffer: B) -> Result<Region<B>, Failed<B>> {
        Region::expose(&self.handle, buffer)
    }

    /// The transports to the other ranks of its job, for people to read: `shm`, `shm+tcp`, `fabric:verbs;ofi_rxm`,
    /// `sim` in a simulated world, or `none` with no job. It contains `shm`, `tcp` and `fabric` if those are open;
    /// the rest may change. For a connection, ask [`Peer::transport_name`].
    pub fn transport_name(&self) -> &str {
        &self.handle.transport_name
    }

    /// Every operation that has started and not ended, awaited or not, oldest first.
    ///
    /// It holds up communication while it looks, for a time that grows with their number. To have the
    /// list logged when a job is stuck, set [`Builder::stall_warn`].
    ///
    /// ```
    /// # let worlds = rma_async::World::local(2)?;
    /// let _receive = worlds[0].peer(1)?.recv::<u8>(7);
    /// let pending = &worlds[0].endpoint().pending()[0];
    /// assert_eq!((pending.rank(), pending.tag()), (Some(1), Some(7)));
    /// println!("{pending}"); // receive, rank 1, tag 7, 0.00 s old: waits for a matching message
    /// # Ok::<(), rma_async::Error>(())
    /// ```
    pub fn pending(&self) -> Vec<Pending> {
        self.handle.pending()
    }

    /// Counts of what it has done, and the state of its heap.
    pub fn stats(&self) -> Stats {
        Stats::of(&self.handle)
    }

    /// The queues, registrations, descriptors and memory that it holds now.
    pub fn resources(&self) -> Resources {
        Resources::of(&self.handle)
    }

    /// The next lane, as a thread would be given it: a new one up to the [limit](crate::Builder::lane_limit),
    /// and then each in turn. Opening one blocks, for some milliseconds, and it stays open.
    ///
    /// # Errors
    ///
    /// If one has to be opened, and this rank has closed or the system is at a limit.
    pub fn lane(&self) -> Result<Lane> {
        Ok(Lane { number: self.handle.next_lane()?, handle: self.handle.clone() })
    }

    /// Does a bounded amount of communication without blocking, and tells whether there was any to do.
    ///
    /// With [`ProgressPlace::Manual`](crate::ProgressPlace::Manual), call it often: peers wait for
    /// it, as do your own operations while you are not awaiting one. Otherwise it is never needed.
    pub fn progress(&self) -> bool {
        crate::progress::progress_by_hand(&self.handle)
    }
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").field("settings", &self.handle.settings).finish_non_exhaustive()
    }
}
