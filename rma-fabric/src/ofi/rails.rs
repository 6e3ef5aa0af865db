//! The ports of one transport, one for each NIC that it uses, and the memory that is registered with them.

use std::os::fd::BorrowedFd;

use rma_core::Rank;
use rma_core::error::{Cause, Error, Result};
use rma_core::memory::Extent;
use rma_core::transport::{Locator, Post, Transfer, Usage};
use rma_fabric_sys::{FI_ENOKEY, FI_MR_ENDPOINT, FI_MR_LOCAL};

use super::port::Local;
use super::registry::{Registry, Rights};
use super::{Address, Code, Completion, Kind, Port, Refused, Work};

/// The locator of no bytes, which providers refuse to register. No registration has this key.
const NOWHERE: Locator = Locator::new(u64::MAX, 0);
/// A transfer of up to this many bytes is copied through a slot, and so needs no registration.
const MOST_COPIED: usize = 8 << 10;

/// The fields are in the order in which they must be dropped.
pub(crate) struct Rails {
    /// Not empty. They have one provider.
    ports: Vec<Port>,
    registry: Registry,
}

impl Rails {
    pub(crate) fn new(ports: Vec<Port>) -> Self {
        Self { ports, registry: Registry::default() }
    }

    #[inline]
    pub(crate) fn ports(&self) -> &[Port] {
        &self.ports
    }

    #[inline]
    pub(crate) fn port(&mut self, rail: usize) -> &mut Port {
        &mut self.ports[rail]
    }

    pub(crate) fn kind(&self) -> Kind {
        self.ports[0].domain().terms.kind
    }

    pub(crate) fn count(&self, usage: &mut Usage) {
        self.ports.iter().for_each(|port| port.count(usage));
        usage.registrations += self.registry.count() * self.ports.len();
    }

    #[inline]
    pub(crate) fn wait_fds(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.ports.iter().filter_map(Port::wait_fd)
    }

    pub(crate) fn has_wait_fds(&self) -> bool {
        self.wait_fds().count() == self.ports.len()
    }

    /// Whether there is nothing to take, and the wait fds, if any, will tell when there is.
    pub(crate) fn may_sleep(&mut self) -> bool {
        self.ports.iter_mut().all(Port::may_sleep)
    }

    pub(crate) fn is_reading(&self) -> bool {
        self.posts().any(|work| work.is_read)
    }

    fn posts(&self) -> impl Iterator<Item = Work> {
        self.ports.iter().flat_map(Port::posts)
    }

    /// Drives the providers, and takes the next completion. An error is the end of the transport.
    #[inline]
    pub(crate) fn next(&mut self) -> Result<Option<Completion<'_>>, String> {
        let (first, further) = self.ports.split_first_mut().expect("there is a port");
        // Those have no more completions than there are transfers in flight, so they cannot starve the first.
        for port in further {
            if let Some(completion) = port.next()? {
                return Ok(Some(completion));
            }
        }
        first.next()
    }

    /// Lets `peer`, and in truth whoever has the locator, reach `extent`. The locator of a pool's bytes reaches all of that pool.
    pub(crate) fn expose(
        &mut self,
        peer: Rank,
        extent: Extent<'_>,
        writable: bool,
    ) -> Result<Locator> {
        if extent.len == 0 {
            return Ok(NOWHERE);
        }
        // A software provider registers for nothing, so there each peer has a key that ends with its link.
        let (is_software, Self { ports, registry }) = (self.kind() == Kind::Tcp, &mut *self);
        let rights = if writable { Rights::RemoteWrite } else { Rights::RemoteRead };
        let exposed = match extent.memory.is_pool() {
            true => registry.expose_span(ports, peer, extent, Rights::RemoteWrite),
            false => registry.expose_region(ports, peer, extent, rights, is_software),
        };
        exposed.map_err(|code| self.cannot_register(extent, code))
    }

    /// Lets `peer` read `extent`, by a key that may be in use already.
    pub(crate) fn expose_message(&mut self, peer: Rank, extent: Extent<'_>) -> Result<Locator> {
        if extent.len == 0 || extent.memory.is_pool() || self.kind() == Kind::Tcp {
            return self.expose(peer, extent, false);
        }
        let exposed = self.registry.expose_span(&self.ports, peer, extent, Rights::RemoteRead);
        exposed.map_err(|code| self.cannot_register(extent, code))
    }

    pub(crate) fn withdraw(&mut self, peer: Rank, locator: Locator) {
        self.registry.withdraw(peer, locator);
    }

    pub(crate) fn withdraw_all(&mut self, peer: Rank) {
        self.registry.withdraw_all(peer);
    }

    /// Starts a read or a write, which is not empty.
    ///
    /// # Safety
    ///
    /// As for `Rdma::transfer`.
    #[inline]
    pub(crate) unsafe fn transfer(
        &mut self,
        rail: usize,
        to: Address,
        peer: Rank,
        transfer: Transfer<'_>,
    ) -> Result<Post, Refused> {
        let extent = transfer.local;
        let local = if !self.ports[0].domain().has_mode(FI_MR_LOCAL) {
            Local::Plain
        } else if extent.len <= MOST_COPIED && !extent.memory.is_pool() {
            Local::Copied(extent.memory.clone(), extent.offset)
        } else {
            match self.registry.span(&self.ports, extent, Rights::Local) {
                Ok(keys) => Local::Registered(keys),
                // Those will unpin their memory.
                Err(_) if self.posts().any(|work| work.peer == peer && work.transfer.is_some()) => {
                    return Ok(Post::Busy);
                }
                Err(code) => return Err(Refused::Locally(self.cannot_register(extent, code))),
            }
        };
        // SAFETY: the caller's promise is passed on, and `local` is of the transfer's bytes.
        unsafe { self.ports[rail].transfer(to, peer, transfer, local) }
    }

    #[cold]
    fn cannot_register(&self, extent: Extent<'_>, code: Code) -> Error {
        let len = if extent.memory.is_pool() { extent.memory.size() } else { extent.len };
        let limit = rustix::process::getrlimit(rustix::process::Resource::Memlock).current;
        let remedy = match limit.filter(|_| code != Code(FI_ENOKEY)) {
            Some(limit) => format!("{limit} bytes may be pinned; raise `ulimit -l`"),
            None => "the provider is at its limit; revoke some regions".into(),
        };
        let why = self.ports[0].describe(code);
        Cause::Limit(format!("cannot register {len} bytes with libfabric: {why}; {remedy}")).into()
    }
}

impl Drop for Rails {
    /// Registrations outlast the operations that use them, unless they are bound to the endpoints.
    fn drop(&mut self) {
        if self.ports[0].domain().has_mode(FI_MR_ENDPOINT) {
            self.ports.iter_mut().for_each(Port::drop_registrations);
            self.registry = Registry::default();
        }
    }
}
