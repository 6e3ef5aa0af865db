//! Ends links.
//!
//! The control connection can overtake the fabric. So whoever cuts a link says how many messages it
//! has sent, and keeps the provider going until the other side has them and hangs up.

use std::time::{Duration, Instant};

use rma_core::Rank;
use rma_core::error::{Error, lost};
use rma_core::transport::{Event, MAX_FRAME, Transport};
use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::io::Errno;

use super::FabricTransport;
use crate::control::Record;
use crate::link::{Link, Phase};

/// How long either side waits for the last messages.
const GRACE: Duration = Duration::from_millis(500);

impl FabricTransport {
    /// Loses a peer, once the messages that are here already have been taken.
    pub(super) fn fail(&mut self, peer: Rank, why: impl Into<String>) {
        self.end(peer, lost(peer, why), 0);
    }

    fn end(&mut self, peer: Rank, error: Error, expected: u64) {
        let link = self.link(peer);
        if !link.is_cut() && !matches!(link.phase, Phase::Ending { .. }) {
            link.phase = Phase::Ending { error, expected };
            link.socket.iter().for_each(|socket| socket.unwatch());
            self.set_timer(peer, GRACE);
            self.unsettle(peer);
        }
    }

    pub(super) fn on_bye(&mut self, peer: Rank, sent: u64) {
        self.end(peer, lost(peer, "it has gone, or has disconnected this rank"), sent);
        self.forget_if_leaving(peer);
    }

    pub(super) fn on_hang_up(&mut self, peer: Rank, error: Option<Errno>) {
        let timeout = self.door.membership.timeout;
        self.link(peer).socket = None;
        match error {
            None | Some(Errno::CONNRESET | Errno::PIPE) => self.fail(peer, "its process ended, or it left the job"),
            Some(error) => self.fail(peer, format!("its host does not answer within RMA_PEER_TIMEOUT, which is {timeout:?}: {error}")),
        }
        self.forget_if_leaving(peer);
    }

    pub(super) fn on_parting_overdue(&mut self, peer: Rank) {
        self.forget_if_leaving(peer);
        self.bury(peer);
    }

    /// Tells the engine of a link that is ending.
    pub(super) fn bury(&mut self, peer: Rank) {
        if let Phase::Ending { error, .. } = &self.link(peer).phase {
            let error = error.clone();
            self.cut(peer);
            // What it has sent may be in a buffer or a NIC still, whatever has become of it.
            self.events.push_back(Event::Lost { peer, error, silent: false });
        }
    }

    pub(super) fn cut(&mut self, peer: Rank) {
        self.addresses.remove(&peer);
        self.held.take_if(|(sender, _)| *sender == peer);
        let link =
            self.links.get_or_insert_with(peer, || Box::new(Link::new(Phase::Gone, None, 0)));
        if link.is_cut() {
            return;
        }
        let is_healthy = link.is_open && matches!(link.phase, Phase::Joined);
        (link.phase, link.crossed, link.owes_probe) = (Phase::Leaving, None, false);
        link.socket.iter().for_each(|socket| socket.send_last(&Record::Bye(link.sent)));
        if is_healthy { self.set_timer(peer, GRACE) } else { self.forget_if_leaving(peer) }
    }

    fn forget_if_leaving(&mut self, peer: Rank) {
        let link = self.link(peer);
        if matches!(link.phase, Phase::Leaving) {
            (link.phase, link.socket, link.due) = (Phase::Gone, None, None);
            // Not sooner: a provider answers a bad key by dropping the connection, messages and all.
            self.port().withdraw_all(peer);
        }
    }

    fn is_parting(&mut self) -> bool {
        self.port().is_reading()
            || self.links.iter().any(|(_, link)| matches!(link.phase, Phase::Leaving))
    }
}

impl Drop for FabricTransport {
    fn drop(&mut self) {
        for peer in self.links.iter().map(|(peer, _)| peer).collect::<Vec<_>>() {
            self.cut(peer);
        }
        let (deadline, mut frame) = (Instant::now() + GRACE, vec![0; MAX_FRAME]);
        let step = Timespec { tv_sec: 0, tv_nsec: 200_000 };
        while self.is_parting() && Instant::now() < deadline {
            if self.poll(&mut frame).is_none() {
                let _ = rustix::event::poll(
                    &mut [PollFd::new(&self.bell.epoll, PollFlags::IN)],
                    Some(&step),
                );
                self.service();
            }
        }
        self.port.take().expect("it is taken only here").close();
    }
}
