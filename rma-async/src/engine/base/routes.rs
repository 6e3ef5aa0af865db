//! The route table: every transport of one lane, and one fd that shows the news of them all.

use std::mem::MaybeUninit;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rma_core::Rank;
use rma_core::error::{Cause, Result, invalid, system};
use rma_core::transport::{Event, Landing, Sleep, Transport, Usage};
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};

use super::directory::{Directory, Way};
use super::loopback::Loopback;

/// The index of a transport in the table.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Route(u8);

impl Route {
    pub(crate) const LOOPBACK: Self = Self(0);
}

/// Names a transport for connections. The fabric has one for each of our addresses that is in use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Carrier {
    Shm,
    Tcp,
    Fabric(IpAddr),
}

/// The epoll token of the directory. A transport's token is its index.
const DIRECTORY: u64 = u64::MAX;

pub(crate) struct Routes {
    /// The loopback, the `job` transports, and one for each of `carriers`. Empty once the endpoint is down.
    transports: Vec<Box<dyn Transport>>,
    job: usize,
    carriers: Vec<Carrier>,
    /// Present if the job has ranks that only an address can reach.
    directory: Option<Directory>,
    /// Absent in a simulation, which has no fds.
    epoll: Option<OwnedFd>,
    /// The transport that was polled last. The next poll starts after it, so a busy one starves no other.
    turn: usize,
    is_software: bool,
    /// Some transport that is in use makes a system call for each poll.
    pub(crate) has_costly_polls: bool,
}

impl Routes {
    /// `job` has the transports to the other ranks, and is empty for an endpoint that is in no job.
    pub(crate) fn new(
        rank: Rank,
        job: Vec<Box<dyn Transport>>,
        directory: Option<Directory>,
    ) -> Result<Self> {
        let has_fds = job.iter().all(|via| via.wait_fd().is_some());
        let epoll = has_fds.then(|| epoll::create(CreateFlags::CLOEXEC)).transpose();
        let mut routes = Self {
            transports: vec![Box::new(Loopback::new(rank))],
            job: job.len(),
            carriers: Vec::new(),
            directory,
            epoll: epoll.map_err(|error| system("wait for the transports", error))?,
            turn: 1,
            is_software: false,
            has_costly_polls: false,
        };
        routes.watch(routes.directory.as_ref().map(AsFd::as_fd), DIRECTORY)?;
        job.into_iter().try_for_each(|transport| routes.push(transport))?;
        Ok(routes)
    }

    fn watch(&self, fd: Option<BorrowedFd<'_>>, token: u64) -> Result<()> {
        let Some((epoll, fd)) = self.epoll.as_ref().zip(fd) else { return Ok(()) };
        epoll::add(epoll, fd, EventData::new_u64(token), EventFlags::IN)
            .map_err(|error| system("wait for a transport", error))
    }

    fn push(&mut self, transport: Box<dyn Transport>) -> Result<()> {
        u8::try_from(self.transports.len())
            .map_err(|_| Cause::Limit("an endpoint has at most 255 transports".into()))?;
        self.watch(transport.wait_fd(), self.transports.len() as u64)?;
        self.transports.push(transport);
        Ok(())
    }

    /// The job's transports, for people to read.
    pub(crate) fn name(&self) -> String {
        let names: Vec<_> = self.transports[1..=self.job].iter().map(|via| via.name()).collect();
        if names.is_empty() { "none".into() } else { names.join("+") }
    }

    /// `None` once the endpoint is down.
    #[inline(always)]
    pub(crate) fn get(&mut self, route: Route) -> Option<&mut (dyn Transport + 'static)> {
        self.transports.get_mut(usize::from(route.0)).map(|via| &mut **via)
    }

    /// The transport for connections by `carrier`, if it is open. Fails in a simulation.
    pub(crate) fn carrier(&self, carrier: Carrier) -> Result<Option<Route>> {
        self.epoll
            .as_ref()
            .ok_or_else(|| invalid("a simulated world can neither listen nor connect"))?;
        Ok(self
            .carriers
            .iter()
            .position(|&it| it == carrier)
            .map(|at| Route((1 + self.job + at) as u8)))
    }

    pub(crate) fn add(&mut self, carrier: Carrier, transport: Box<dyn Transport>) -> Result<()> {
        self.push(transport).map(|()| self.carriers.push(carrier))
    }

    /// Starts to connect to another rank of the job.
    pub(super) fn dial(&mut self, peer: Rank) -> Result<()> {
        match &self.directory {
            Some(directory) => {
                directory.ask(peer);
                Ok(())
            }
            None => self.dial_at(peer, Way { transport: 0, address: None }),
        }
    }

    pub(super) fn dial_at(&mut self, peer: Rank, way: Way) -> Result<()> {
        let via = self.transports.get_mut(1 + way.transport).filter(|_| way.transport < self.job);
        via.ok_or(Cause::Closed)?.connect(peer, way.address)
    }

    /// A rank of the job is cut off on every job transport, since it could still dial on any of them.
    pub(super) fn disconnect(&mut self, peer: Rank, route: Option<Route>) {
        let indices = match route.map(|route| usize::from(route.0)) {
            Some(index) if !(1..=self.job).contains(&index) => index..=index,
            _ => 1..=self.job,
        };
        self.transports.get_mut(indices).into_iter().flatten().for_each(|via| via.disconnect(peer));
    }

    /// The next event of any transport but the loopback.
    #[inline(always)]
    pub(crate) fn poll(
        &mut self,
        frame: &mut [u8],
        landing: Option<&mut Landing<'_>>,
    ) -> Option<Event> {
        match &mut self.transports[..] {
            [_, only] => only.poll(frame, landing),
            _ => self.poll_in_turn(frame, landing),
        }
    }

    fn poll_in_turn(
        &mut self,
        frame: &mut [u8],
        mut landing: Option<&mut Landing<'_>>,
    ) -> Option<Event> {
        (1..self.transports.len()).find_map(|_| {
            self.turn = if self.turn + 1 < self.transports.len() { self.turn + 1 } else { 1 };
            self.transports[self.turn].poll(frame, landing.as_deref_mut())
        })
    }

    /// The transport whose event `poll` has just returned.
    pub(crate) fn polled(&self) -> Route {
        Route(self.turn as u8)
    }

    /// Returns whether there is traffic that may bring no event, and the directory's answers.
    pub(super) fn service(&mut self) -> (bool, Vec<(Rank, Result<Way>)>) {
        let (mut room, mut has_traffic, mut found) =
            ([MaybeUninit::uninit(); 16], false, Vec::new());
        let ready = self
            .epoll
            .as_ref()
            .and_then(|epoll| epoll::wait(epoll, &mut room, Some(&Timespec::default())).ok());
        for event in ready.map_or(&[][..], |(ready, _)| ready) {
            match (event.data.u64(), &self.directory) {
                (DIRECTORY, Some(directory)) => found = directory.answers(),
                (index, _) => has_traffic |= self.transports[index as usize].service(),
            }
        }
        (has_traffic, found)
    }

    pub(crate) fn arm(&mut self) -> Sleep {
        self.transports.iter_mut().map(|via| via.arm()).min().unwrap_or(Sleep::No)
    }

    pub(crate) fn arm_briefly(&mut self) -> Sleep {
        self.transports.iter_mut().map(|via| via.arm_briefly()).min().unwrap_or(Sleep::No)
    }

    pub(crate) fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        self.epoll.as_ref().map(AsFd::as_fd)
    }

    /// A link has opened on `route`.
    pub(super) fn on_connected(&mut self, route: Route) {
        let Some(rdma) = self.get(route).and_then(Transport::rdma) else { return };
        let (is_software, is_costly) =
            (rdma.is_software() && !rdma.is_streamed(), rdma.is_polled_by_system_call());
        self.is_software |= is_software;
        self.has_costly_polls |= is_costly;
    }

    /// Whether some transport that is in use and is not streamed moves its bytes with the CPU of whoever posts and polls.
    #[inline]
    pub(crate) fn is_software(&self) -> bool {
        self.is_software
    }

    pub(super) fn motion(&self, route: Route, peer: Rank) -> u64 {
        self.transports.get(usize::from(route.0)).map_or(0, |via| via.motion(peer))
    }

    pub(crate) fn is_flushed(&self) -> bool {
        self.transports.iter().all(|via| via.is_flushed())
    }

    pub(crate) fn count(&self, usage: &mut Usage) {
        usage.fds += usize::from(self.epoll.is_some()) + usize::from(self.directory.is_some());
        self.transports.iter().for_each(|via| via.count(usage));
    }

    pub(crate) fn close(&mut self) {
        self.transports.clear();
        (self.directory, self.epoll) = (None, None);
    }

    pub(super) fn is_closed(&self) -> bool {
        self.transports.is_empty()
    }

    /// Leaks the transports in a child of `fork`. Even a drop would act on what libfabric shares with the parent.
    pub(crate) fn disown(&mut self) {
        let inherited = self.transports.split_off(self.transports.len().min(1));
        std::mem::forget((inherited, self.directory.take(), self.epoll.take()));
    }
}
