//! Ends links.
//!
//! The control connection can overtake the fabric. So each side says in its `Bye` how many messages
//! it has sent, hangs up once it has the other's, and keeps the provider going until the other has too.

use std::time::{Duration, Instant};

use rma_core::Rank;
use rma_core::error::{Result, lost};
use rma_core::transport::{Event, MAX_FRAME, Transport};
use rma_net::socket::{is_hang_up, why_silent};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::{FabricTransport, Path};
use crate::control::{Record, Socket};
use crate::link::Phase;
use crate::ofi::Kind;

/// How long either side waits for the last messages.
const GRACE: Duration = Duration::from_millis(500);
/// How long rxm's own last packets are waited for, which nobody counts.
const AFTERMATH: Duration = Duration::from_millis(5);
const POLLS_PER_STEP: usize = 256;

impl FabricTransport {
    /// Loses a peer, once the messages that are here or announced have been taken.
    pub(super) fn fail(&mut self, peer: Rank, why: impl Into<String>) {
        self.leave_host(peer);
        let link = self.link(peer);
        if !link.is_cut() && !matches!(link.phase, Phase::Ending(_)) {
            link.socket.take_if(|_| link.route.is_none());
            link.phase = Phase::Ending(lost(peer, why));
            self.set_timer(peer, GRACE);
        }
        self.retry_later(peer);
    }

    pub(super) fn on_bye(&mut self, peer: Rank, sent: u64) {
        self.link(peer).last_count = Some(sent);
        self.fail(peer, "it has gone, or has disconnected this rank");
    }

    pub(super) fn on_hang_up(&mut self, peer: Rank, error: Option<Errno>) {
        let (timeout, link) = (self.membership.timeout, self.link(peer));
        match error.filter(|_| !is_hang_up(error)) {
            None => {
                link.socket.iter().for_each(Socket::unwatch);
                link.has_hung_up = true;
                self.fail(peer, "its process ended, or it left the job");
            }
            Some(error) => {
                for peer in self.with_neighbours(peer) {
                    self.link(peer).socket = None;
                    self.fail(peer, why_silent(timeout, error));
                }
            }
        }
    }

    /// What is still in the queue is taken first: it may be we who were slow.
    pub(super) fn on_parting_overdue(&mut self, peer: Rank) {
        let link = self.link(peer);
        link.overdue_at = Some(link.received);
        self.retry_later(peer);
    }

    /// Reads the control connection, unless that was done a moment ago. A process that has been stopped must not go on unawares.
    #[inline]
    pub(super) fn look_for_bye(&mut self, peer: Rank) {
        let (link, now) = (self.link(peer), Instant::now());
        if now - link.checked > GRACE / 4 {
            link.checked = now;
            self.read_socket(peer);
        }
    }

    /// Fails a transfer that may have reached memory that the peer has retired. It retires nothing
    /// until we have hung up, or its `Bye` has had the grace to arrive.
    #[inline]
    pub(super) fn vouch_for_transfer(&mut self, peer: Rank) -> Result<()> {
        self.look_for_bye(peer);
        match &self.link(peer).phase {
            Phase::Ending(error) => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Takes the next step of a link that is ending or leaving, unless that has to wait for
    /// messages and may. Tells whether it is waiting for them.
    pub(super) fn go_on_parting(&mut self, peer: Rank) -> bool {
        let link = self.link(peer);
        let is_overdue = link.overdue_at.is_some();
        let has_all = link.received >= link.last_count.unwrap_or(0);
        match &link.phase {
            Phase::Ending(_) | Phase::Leaving if !has_all && !is_overdue => return true,
            Phase::Ending(error) => {
                // What it has sent may be in a buffer or a NIC still, whatever has become of it.
                let event = Event::Lost { peer, error: error.clone(), silent: false };
                self.events.push_back(event);
                self.cut(peer);
            }
            Phase::Leaving if is_overdue || link.has_hung_up || link.socket.is_none() => {
                // One that never opened may have left the provider half way through connecting.
                let is_loose = link.route.is_some()
                    && !(link.is_open
                        && has_all
                        && link.has_hung_up
                        && !link.paths.iter().any(Path::is_busy));
                (link.phase, link.socket, link.due) = (Phase::Gone, None, None);
                if link.route.is_some() {
                    let may_be_sending = link.last_count != Some(link.received);
                    self.port().on_parted(may_be_sending);
                }
                self.has_loose_ends |= is_loose;
                // Not sooner: a provider answers a bad key by dropping the connection, messages and all.
                self.rails().withdraw_all(peer);
                self.events.push_back(Event::Parted);
                self.bell.ring();
            }
            Phase::Leaving if link.last_count.is_some() => {
                link.socket.iter().for_each(Socket::hang_up)
            }
            _ => {}
        }
        false
    }

    pub(super) fn cut(&mut self, peer: Rank) {
        self.held.take_if(|(sender, _)| *sender == peer);
        let link = self.link_or_new(peer, 0);
        if link.is_cut() {
            return;
        }
        link.tell(Record::Bye);
        link.socket.take_if(|_| link.route.is_none());
        (link.phase, link.crossed, link.owes_probe, link.overdue_at) =
            (Phase::Leaving, None, false, None);
        self.leave_host(peer);
        self.set_timer(peer, GRACE);
        if self.go_on_parting(peer) {
            self.retry_later(peer);
        }
    }

    fn has_last_words(&mut self) -> bool {
        self.rails().is_reading()
            || self.links.iter().any(|(_, link)| matches!(link.phase, Phase::Leaving))
    }

    /// Keeps the provider going for at most `time`, and tells whether it is wanted for longer.
    fn linger(&mut self, time: Duration, is_wanted: fn(&mut Self) -> bool) -> bool {
        let (deadline, mut frame) = (Instant::now() + time, vec![0; MAX_FRAME]);
        let step = Timespec { tv_sec: 0, tv_nsec: 200_000 };
        while is_wanted(self) && Instant::now() < deadline {
            let _ = rustix::event::poll(
                &mut [PollFd::new(&self.bell.epoll, PollFlags::IN)],
                Some(&step),
            );
            self.service();
            (0..POLLS_PER_STEP)
                .take_while(|_| self.poll(&mut frame, None).is_some())
                .for_each(drop);
        }
        is_wanted(self)
    }
}

impl Drop for FabricTransport {
    /// An endpoint that would crash the process as it closes is left open, with its memory mapped.
    /// rxm 1.17 over tcp does so with a read half received. rxm over verbs, at least up to 2.4, does so
    /// if any message arrives meanwhile, and only a peer that has parted properly will send none.
    fn drop(&mut self) {
        self.for_each_peer(Self::cut);
        let may_get_messages = self.linger(GRACE, Self::has_last_words) || self.has_loose_ends;
        let minds_messages = self.is_in_use && self.rails().kind() == Kind::Verbs;
        if minds_messages {
            self.linger(AFTERMATH, |_| true);
        }
        if self.rails().is_reading() || (minds_messages && may_get_messages) {
            rma_core::log!(debug, "the libfabric endpoint cannot be closed safely, and stays open");
            std::mem::forget(self.rails.take());
        }
    }
}
