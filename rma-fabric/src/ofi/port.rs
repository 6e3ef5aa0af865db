//! One reliable-datagram endpoint with all that it needs: opening it, naming peers, and closing it.

mod addresses;
mod operations;
mod quota;
mod shares;

use std::os::fd::BorrowedFd;
use std::ptr::null_mut;
use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Cause, Result};
use rma_core::memory::Extent;
use rma_core::transport::Usage;
use rma_fabric_sys::*;
use rma_os::signal::Mask;

use super::queue::Queue;
use super::slots::Slots;
use super::{Code, Domain, Object, Offer, Registration, check};
pub(crate) use addresses::Address;
use addresses::Book;
pub(super) use operations::Local;
use operations::Use;
pub(crate) use operations::{Completion, Refused, Work};
use quota::Quota;
use shares::Shares;

/// A message is this many bytes of the transport's own, and then a frame.
pub(crate) const STAMP: usize = 16;
/// The longest address of an endpoint.
pub(crate) const MAX_NAME: usize = 256;

/// The fields are in the order in which they must be dropped (F2, T1).
pub(crate) struct Port {
    /// Taken only by `drop`.
    endpoint: Option<Object<fid_ep>>,
    /// What each slot is used for.
    uses: Vec<Use>,
    /// One for each block of slots, if the provider wants local memory registered.
    blocks: Vec<Registration>,
    queue: Queue,
    addresses: Object<fid_av>,
    book: Book,
    pub(super) domain: Arc<Domain>,
    slots: Slots,
    free: Vec<usize>,
    /// Slots for receiving that the provider does not have.
    unposted: Vec<usize>,
    quota: Quota,
    shares: Shares,
    library: &'static Library,
    /// Its number among the transport's rails. Only the first gets messages.
    rail: usize,
}

impl Port {
    /// Opens an endpoint for a job of `ranks`, in a new domain or in one of the same offer, and for
    /// frames of up to `frame` bytes. Without `may_sleep` it has no wait fd to keep up.
    pub(crate) fn open(
        offer: &Offer,
        domain: Option<Arc<Domain>>,
        ranks: Rank,
        frame: usize,
        may_sleep: bool,
        rail: usize,
    ) -> Result<Self> {
        let _for_its_threads = Mask::block_asynchronous();
        let library = offer.library();
        Self::try_open(offer, domain, ranks, frame, may_sleep, rail).map_err(|(step, Code(code))| {
            let (provider, domain) = (&offer.summary.provider, &offer.summary.domain);
            let remedy = match code as i32 {
                libc::ENOMEM | libc::EPERM => "check `ulimit -l` and `ulimit -v`",
                _ => "check `ulimit -n`, set FI_LOG_LEVEL=warn for details, or choose another with RMA_PROVIDER",
            };
            let why = library.describe(code as i32);
            Cause::Limit(format!(
                "libfabric's {provider} on {domain} cannot {step}: {why}; {remedy}"
            ))
            .into()
        })
    }

    fn try_open(
        offer: &Offer,
        domain: Option<Arc<Domain>>,
        ranks: Rank,
        frame: usize,
        may_sleep: bool,
        rail: usize,
    ) -> std::result::Result<Self, (&'static str, Code)> {
        let during = |step| move |code| (step, code);
        let domain =
            domain.map_or_else(|| Domain::open(offer), Ok).map_err(during("open its domain"))?;
        let queue = Queue::open(&domain, may_sleep).map_err(during("open a completion queue"))?;
        let at = domain.as_ptr();
        // The count is a hint, and state should grow with the peers in use.
        let mut attr = fi_av_attr { count: ranks.min(64) as usize, ..Default::default() };
        // SAFETY: this is `fi_av_open` on an open domain.
        let addresses = unsafe {
            Object::open(|out| call!((*at).ops, av_open(at, &mut attr, out, null_mut())))
        }
        .map_err(during("open an address vector"))?;
        // SAFETY: this is `fi_endpoint`, with the answer that the domain was opened from.
        let endpoint = unsafe {
            Object::open(|out| call!((*at).ops, endpoint(at, offer.as_ptr(), out, null_mut())))
        }
        .map_err(during("open an endpoint"))?;
        // SAFETY: the endpoint is dropped first, here and in `Port`. Enabling takes no argument.
        unsafe {
            (endpoint.bind(&addresses, 0))
                .and_then(|()| endpoint.bind(&queue.queue, FI_TRANSMIT | FI_RECV))
                .and_then(|()| endpoint.control(FI_ENABLE, null_mut()))
        }
        .map_err(during("enable an endpoint"))?;
        let (receives, transmits) = if domain.terms.is_elastic {
            (usize::MAX, usize::MAX)
        } else {
            // The completion queue must have room for all of both.
            let receives = domain.terms.receives.min(queue.size / 4).max(1);
            (receives, domain.terms.transmits.min(queue.size.saturating_sub(receives)).max(1))
        };
        let receives = if rail == 0 { receives } else { 1 };
        let (uses, blocks, free, unposted) = Default::default();
        let (endpoint, library) = (Some(endpoint), offer.library());
        let mut port = Self {
            endpoint,
            uses,
            blocks,
            queue,
            addresses,
            book: Book::default(),
            domain,
            slots: Slots::new(STAMP + frame),
            free,
            unposted,
            quota: Quota::new(receives),
            shares: Shares::new(transmits),
            library,
            rail,
        };
        for _ in 0..port.quota.target().min(receives) {
            let slot = port.take_slot().map_err(during("register its buffers"))?;
            port.unposted.push(slot);
        }
        port.post_receives().map_err(during("post a receive"))?;
        Ok(port)
    }

    fn endpoint(&self) -> *mut fid_ep {
        self.endpoint.as_ref().expect("it is taken only by `drop`").as_ptr()
    }

    pub(crate) fn domain(&self) -> &Arc<Domain> {
        &self.domain
    }

    pub(crate) fn count(&self, usage: &mut Usage) {
        usage.endpoints += 1;
        usage.queues += 1;
        usage.registrations += self.blocks.len();
        usage.fds += usize::from(self.wait_fd().is_some());
        usage.bytes += self.slots.bytes();
    }

    pub(super) fn describe(&self, Code(code): Code) -> String {
        self.library.describe(code as i32)
    }

    /// What a peer must share with us besides the provider's name.
    pub(crate) fn protocol(&self) -> [u32; 3] {
        self.domain.terms.protocol
    }

    pub(crate) fn max_frame(&self) -> usize {
        self.slots.room() - STAMP
    }

    pub(crate) fn max_transfer(&self) -> usize {
        self.domain.terms.max_size
    }

    /// Whether a peer that has this many unfinished `posts` may have another.
    #[inline]
    pub(crate) fn has_room(&self, posts: usize) -> bool {
        self.shares.allows(posts)
    }

    /// A peer may send to this port from now on.
    pub(crate) fn on_joined(&mut self) {
        self.quota.on_joined();
    }

    /// The link of such a peer has ended, perhaps in the middle of a message to us.
    pub(crate) fn on_parted(&mut self, may_hold_a_receive: bool) {
        self.quota.on_parted(may_hold_a_receive);
    }

    /// Our address, padded with zeros.
    pub(crate) fn name(&self) -> Result<[u8; MAX_NAME]> {
        let (at, mut name, mut len) = (self.endpoint(), [0; MAX_NAME], MAX_NAME - 1);
        // SAFETY: this is `fi_getname`, with room for as many bytes as it is told.
        let status =
            unsafe { call!((*at).cm, getname(at.cast(), name.as_mut_ptr().cast(), &mut len)) };
        let failed =
            |code| Cause::Limit(format!("libfabric gives no address: {}", self.describe(code)));
        Ok(check(status as isize).map(|_| name).map_err(failed)?)
    }

    pub(super) fn register(&self, extent: Extent<'_>, access: u32) -> Result<Registration, Code> {
        let (start, endpoint) =
            (self.domain.hold(extent), self.endpoint.as_ref().expect("it is open"));
        // A locator has less room for the keys of further rails.
        let key_bytes = if self.rail == 0 { size_of::<u64>() } else { size_of::<u32>() };
        // SAFETY: the memory is held (F4), and the endpoint is its own.
        unsafe { self.domain.register(endpoint, start, extent.len, access, key_bytes) }
    }

    /// Only for a port that is about to close.
    pub(super) fn drop_registrations(&mut self) {
        self.uses.clear();
        self.blocks.clear();
    }

    pub(crate) fn wait_fd(&self) -> Option<BorrowedFd<'_>> {
        self.queue.wait_fd()
    }

    /// Whether there is nothing to take, and the wait fd, if any, will tell when there is.
    pub(crate) fn may_sleep(&mut self) -> bool {
        self.post_receives().is_ok() && self.queue.may_sleep(&self.domain)
    }
}

impl Drop for Port {
    fn drop(&mut self) {
        if self.domain.has_mode(FI_MR_ENDPOINT) {
            self.drop_registrations();
        }
        if let Some(Err(endpoint)) = self.endpoint.take().map(Object::close) {
            // It may go on using the memory that the domain holds.
            std::mem::forget((endpoint, self.domain.clone()));
        }
        self.domain.hold_slots(std::mem::take(&mut self.slots));
    }
}
