//! The connections of peers that have been cut off, while our last frames are on their way.
//!
//! Closing a socket that still receives would reset the connection, and lose those frames. So the socket
//! stays open, and discards what comes, for as long as its bytes keep being delivered.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rma_net::bell::Bell;
use rustix::net::{RecvFlags, Shutdown, sockopt};

use crate::channel::Channel;
use crate::link::Link;
use crate::stream::unless_blocked;
use crate::sys::TcpInfo;

/// The tokens of these sockets start here, far above those of a door's strangers.
pub(crate) const FIRST_TOKEN: u64 = 1 << 62;
/// A socket is closed once it has delivered nothing for this long.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Leaving {
    links: BTreeMap<u64, Box<Link>>,
    /// When to check each link, with its token and the bytes that it had delivered before.
    checks: VecDeque<(Instant, u64, u64)>,
    count: u64,
}

fn is_delivered(link: &Link) -> bool {
    !link.has_output() && TcpInfo::of(link.stream.as_fd()).is_delivered()
}

impl Leaving {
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
            self.plan_check(token, TcpInfo::of(link.stream.as_fd()).bytes_acked, bell);
            self.links.insert(token, link);
            self.serve(token);
        }
    }

    fn plan_check(&mut self, token: u64, delivered: u64, bell: &mut Bell) {
        let due = Instant::now() + GRACE;
        self.checks.push_back((due, token, delivered));
        bell.ring_by(due);
    }

    /// Writes and discards what it can, and closes the socket if the peer has closed its own.
    pub(crate) fn serve(&mut self, token: u64) {
        let Some(link) = self.links.get_mut(&token) else { return };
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
        let now = Instant::now();
        while let Some((_, token, before)) = self.checks.pop_front_if(|(due, ..)| *due <= now) {
            let undelivered = self.links.get(&token).filter(|link| !is_delivered(link));
            match undelivered.map(|link| TcpInfo::of(link.stream.as_fd()).bytes_acked) {
                Some(delivered) if delivered > before => self.plan_check(token, delivered, bell),
                _ => drop(self.links.remove(&token)),
            }
        }
        self.checks.front().into_iter().for_each(|&(due, ..)| bell.ring_by(due));
    }

    /// Blocks until every socket is closed. No event marks a delivery, so this polls.
    pub(crate) fn finish(&mut self, bell: &mut Bell) {
        while !self.links.is_empty() {
            std::thread::sleep(Duration::from_micros(200));
            self.links
                .keys()
                .copied()
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|token| self.serve(token));
            self.links.retain(|_, link| !is_delivered(link));
            self.run_timers(bell);
        }
    }
}
