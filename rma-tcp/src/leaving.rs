//! The connections of peers that have been cut off, while our last frames are on their way.
//!
//! Closing a socket that still receives would reset the connection, and lose those frames. So the socket
//! stays open, and discards what comes, for as long as its bytes keep being delivered.

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rma_core::stream::Channel;
use rma_net::bell::Bell;
use rustix::net::{RecvFlags, Shutdown, sockopt};

use crate::link::Link;
use crate::stream::unless_blocked;
use crate::sys::TcpInfo;

/// The tokens of these sockets start here, far above those of a door's strangers.
pub(crate) const FIRST_TOKEN: u64 = 1 << 62;
/// How long a transport that is dropped waits for these sockets.
const GRACE: Duration = Duration::from_millis(500);

pub(crate) struct Leaving {
    /// Each link by its token, with the bytes that it had delivered at the last check.
    links: BTreeMap<u64, (Box<Link>, Option<u64>)>,
    next_check: Option<Instant>,
    /// A socket is closed once it has delivered nothing between two checks.
    interval: Duration,
    count: u64,
}

fn is_delivered(link: &Link) -> bool {
    !link.has_output() && TcpInfo::of(link.stream.as_fd()).is_delivered()
}

impl Leaving {
    pub(crate) fn new(timeout: Duration) -> Self {
        Self { links: BTreeMap::new(), next_check: None, interval: timeout / 2, count: 0 }
    }

    pub(crate) fn len(&self) -> usize {
        self.links.len()
    }

    /// From this call on, `link` touches no memory of the engine's.
    pub(crate) fn add(&mut self, mut link: Box<Link>, bell: &mut Bell) {
        let mut outbox = std::mem::take(&mut link.channel).outbox;
        outbox.keep_records();
        link.channel = Channel::default();
        link.channel.outbox = outbox;
        self.count += 1;
        let token = FIRST_TOKEN + self.count;
        if link.failure.is_some() {
            // The kernel would otherwise go on trying to deliver, and the peer would not hear of the end.
            let _ = sockopt::set_socket_linger(&link.stream, Some(Duration::ZERO));
        } else if !is_delivered(&link) && link.move_to(&bell.epoll, token).is_ok() {
            self.links.insert(token, (link, None));
            self.serve(token);
            self.plan_check(bell);
        }
    }

    fn plan_check(&mut self, bell: &mut Bell) {
        if !self.links.is_empty() {
            bell.ring_by(*self.next_check.get_or_insert_with(|| Instant::now() + self.interval));
        }
    }

    /// Writes and discards what it can, and closes the socket if the peer has closed its own.
    pub(crate) fn serve(&mut self, token: u64) {
        let Some((link, _)) = self.links.get_mut(&token) else { return };
        link.flush();
        if !link.has_output() {
            link.stream.shut_down(Shutdown::Write);
        }
        let received = rustix::net::recv(&link.stream, &mut [0; 16 << 10], RecvFlags::empty());
        if matches!(unless_blocked(received.map(|(len, _)| len)), Ok(Some(0)) | Err(_)) {
            self.links.remove(&token);
        }
    }

    pub(crate) fn run_timers(&mut self, bell: &mut Bell) {
        if self.next_check.take_if(|due| *due <= Instant::now()).is_some() {
            self.links.retain(|_, (link, before)| {
                let delivered = TcpInfo::of(link.stream.as_fd()).bytes_acked;
                before.replace(delivered) != Some(delivered) && !is_delivered(link)
            });
        }
        self.plan_check(bell);
    }

    /// Blocks until all is delivered, or the grace has passed. No event marks a delivery, so this polls.
    pub(crate) fn finish(&mut self) {
        let start = Instant::now();
        while !self.links.is_empty() && start.elapsed() < GRACE {
            std::thread::sleep(Duration::from_micros(200));
            self.links
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|token| self.serve(token));
            self.links.retain(|_, (link, _)| !is_delivered(link));
        }
    }
}
