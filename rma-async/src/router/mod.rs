//! The transport of a job that uses the fabric: shared memory to ranks on this host, if that is
//! wanted, and the fabric to the rest. The engine sees one transport, and a one-host job has no router.

mod directory;
mod gateway;
mod nobody;

use std::collections::BTreeSet;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Result, system};
use rma_core::memory::{Extent, Memory};
use rma_core::ranks::RankMap;
use rma_core::transport::{Event, Landing, Locator, Post, Sleep, Transfer, Transport, Usage};
use rma_fabric::FabricTransport;
use rma_shm::ShmTransport;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

pub(crate) use directory::{Directory, Way};
pub(crate) use gateway::{Carrier, Gateway};
pub(crate) use nobody::Nobody;

/// Epoll tokens.
const FABRIC: u64 = 0;
const SHM: u64 = 1;
const DIRECTORY: u64 = 2;

pub(crate) struct Router {
    name: String,
    shm: Option<ShmTransport>,
    fabric: FabricTransport,
    directory: Directory,
    epoll: OwnedFd,
    /// The peers that shared memory has connected.
    near: RankMap<()>,
    /// Peers to dial when the directory has answered.
    awaited: BTreeSet<Rank>,
    failures: Vec<Event>,
    /// Whoever had the last event goes second, so that neither starves the other.
    is_fabric_first: bool,
}

impl Router {
    pub(crate) fn new(
        shm: Option<ShmTransport>,
        fabric: FabricTransport,
        directory: Directory,
    ) -> Result<Self> {
        let shm_fd = shm.as_ref().and_then(Transport::wait_fd);
        let fds = [(FABRIC, fabric.wait_fd()), (SHM, shm_fd), (DIRECTORY, Some(directory.as_fd()))];
        let epoll = epoll::create(CreateFlags::CLOEXEC).and_then(|epoll| {
            (fds.into_iter().filter_map(|(token, fd)| Some((token, fd?))))
                .try_for_each(|(token, fd)| {
                    epoll::add(&epoll, fd, EventData::new_u64(token), EventFlags::IN)
                })
                .map(|()| epoll)
        });
        Ok(Self {
            name: shm
                .iter()
                .map(Transport::name)
                .chain([fabric.name()])
                .collect::<Vec<_>>()
                .join("+"),
            epoll: epoll.map_err(|error| system("wait for the transports", error))?,
            shm,
            fabric,
            directory,
            near: RankMap::default(),
            awaited: BTreeSet::new(),
            failures: Vec::new(),
            is_fabric_first: false,
        })
    }

    fn via(&self, peer: Rank) -> &dyn Transport {
        match &self.shm {
            Some(shm) if self.near.contains(peer) => shm,
            _ => &self.fabric,
        }
    }

    #[inline]
    fn to(&mut self, peer: Rank) -> &mut dyn Transport {
        match &mut self.shm {
            Some(shm) if self.near.contains(peer) => shm,
            _ => &mut self.fabric,
        }
    }

    fn dial_found(&mut self) {
        for (peer, way) in self.directory.answers() {
            if !self.awaited.remove(&peer) {
                continue;
            }
            let dialled = way.and_then(|way| match (way, &mut self.shm) {
                (Way { is_near: true, .. }, Some(shm)) => shm.connect(peer),
                (Way { address, .. }, _) => self.fabric.connect_to(peer, address),
            });
            self.failures.extend(dialled.err().map(|error| Event::Lost {
                peer,
                error,
                silent: false,
            }));
        }
    }

    #[inline]
    fn poll_both(
        &mut self,
        mut poll: impl FnMut(&mut dyn Transport) -> Option<Event>,
    ) -> Option<Event> {
        let event = match std::mem::take(&mut self.is_fabric_first) {
            true => poll(&mut self.fabric).or_else(|| self.poll_shm(poll)),
            false => self.poll_shm(&mut poll).or_else(|| poll(&mut self.fabric)),
        };
        if let Some(Event::Connected { peer, .. }) = event {
            self.awaited.remove(&peer);
        }
        event.or_else(|| self.failures.pop())
    }

    #[inline]
    fn poll_shm(
        &mut self,
        poll: impl FnOnce(&mut dyn Transport) -> Option<Event>,
    ) -> Option<Event> {
        let event = poll(self.shm.as_mut()?)?;
        if let Event::Connected { peer, .. } = event {
            self.near.get_or_insert_with(peer, || ());
        }
        self.is_fabric_first = true;
        Some(event)
    }
}

impl Transport for Router {
    fn name(&self) -> &str {
        &self.name
    }

    fn name_for(&self, peer: Rank) -> &str {
        self.via(peer).name()
    }

    fn connect(&mut self, peer: Rank) -> Result<()> {
        if self.awaited.insert(peer) {
            self.directory.ask(peer);
        }
        Ok(())
    }

    fn disconnect(&mut self, peer: Rank) {
        self.awaited.remove(&peer);
        self.shm.iter_mut().for_each(|shm| shm.disconnect(peer));
        self.fabric.disconnect(peer);
    }

    fn give_up(&mut self, peer: Rank, why: &str) -> bool {
        self.fabric.give_up(peer, why)
    }

    fn is_parting(&self, peer: Rank) -> bool {
        self.fabric.is_parting(peer)
    }

    fn max_frame(&self, peer: Rank) -> usize {
        self.via(peer).max_frame(peer)
    }

    fn send(&mut self, peer: Rank, head: &[u8], body: &[u8]) -> Post {
        self.to(peer).send(peer, head, body)
    }

    fn register(&mut self, peer: Rank, extent: Extent<'_>, writable: bool) -> Result<Locator> {
        self.to(peer).register(peer, extent, writable)
    }

    fn deregister(&mut self, peer: Rank, locator: Locator) {
        self.to(peer).deregister(peer, locator);
    }

    fn map(&mut self, peer: Rank, key: u64) -> Result<Arc<dyn Memory>> {
        self.to(peer).map(peer, key)
    }

    fn give(&mut self, peer: Rank, key: u32, memory: &Arc<dyn Memory>) -> Result<()> {
        self.to(peer).give(peer, key, memory)
    }

    fn claim(&mut self, peer: Rank, key: u32) -> Result<Arc<dyn Memory>> {
        self.to(peer).claim(peer, key)
    }

    fn max_transfer(&self) -> usize {
        self.fabric.max_transfer()
    }

    fn is_software(&self) -> bool {
        self.fabric.is_software()
    }

    #[allow(unsafe_code)]
    unsafe fn transfer(&mut self, peer: Rank, transfer: Transfer<'_>) -> Result<Post> {
        // SAFETY: the caller's promise is passed on.
        unsafe { self.fabric.transfer(peer, transfer) }
    }

    fn poll(&mut self, frame: &mut [u8]) -> Option<Event> {
        self.poll_both(|via| via.poll(frame))
    }

    fn poll_into(&mut self, frame: &mut [u8], landing: &mut Landing<'_>) -> Option<Event> {
        self.poll_both(|via| via.poll_into(frame, landing))
    }

    fn service(&mut self) -> bool {
        let (mut room, mut has_traffic) = ([std::mem::MaybeUninit::uninit(); 3], false);
        let ready = epoll::wait(&self.epoll, &mut room, Some(&Timespec::default()));
        for event in ready.map_or(&[][..], |(ready, _)| ready) {
            match event.data.u64() {
                FABRIC => has_traffic = self.fabric.service(),
                SHM => self.shm.iter_mut().for_each(|shm| _ = shm.service()),
                DIRECTORY => self.dial_found(),
                _ => {}
            }
        }
        has_traffic
    }

    fn arm(&mut self) -> Sleep {
        self.shm.iter_mut().map(Transport::arm).fold(self.fabric.arm(), Sleep::min)
    }

    fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        Some(self.epoll.as_fd())
    }

    fn count(&self, usage: &mut Usage) {
        // The epoll set, and the directory's bell.
        usage.fds += 2;
        self.fabric.count(usage);
        self.shm.iter().for_each(|shm| shm.count(usage));
    }

    fn is_flushed(&self) -> bool {
        self.fabric.is_flushed() && self.shm.iter().all(Transport::is_flushed)
    }
}
