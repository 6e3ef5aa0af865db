//! Checks that the fabric carries a link's messages, by comparing counts on the control connection.
//!
//! A provider says nothing of a peer that it cannot connect to, and if a connection breaks it drops
//! what it held and makes another. Messages that are overdue may also mean only that one side is
//! slow. Answered pings, which need both sides to run, tell the two apart. Messages may also wait
//! behind transfers, so a link lives for as long as those of either side complete.

use rma_core::Rank;
use rma_net::socket::{WRONG_INTERFACE, why_path_failed};

use super::{FabricTransport, Path};
use crate::control::{Counts, Record, Socket};
use crate::link::{Audit, Phase};

/// Pings in a row that must be answered with no sign of life. Each gives a rank that is driven
/// by hand, however seldom, another turn at its provider.
pub(super) const ROUNDS: u32 = 16;
/// The timeout is this many pauses between them, and this many waits after a message is sent.
const PAUSES: u32 = 24;
const WAITS: u32 = 4;

impl FabricTransport {
    /// Sees to it that the peer comes to know how many messages we have sent, and that paths with work are checked.
    #[inline]
    pub(super) fn plan_ping(&mut self, peer: Rank) {
        let link = self.link(peer);
        let is_unplanned = link.due.is_none() && !link.awaits_pong;
        if is_unplanned && link.paths.iter().any(Path::is_busy) {
            self.set_timer(peer, self.membership.timeout / PAUSES);
        } else if is_unplanned && link.told < link.sent {
            self.set_timer(peer, self.membership.timeout / WAITS);
        }
    }

    pub(super) fn ping(&mut self, peer: Rank) {
        let link = self.link(peer);
        if matches!(link.phase, Phase::Joined) && !std::mem::replace(&mut link.awaits_pong, true) {
            link.tell(Record::Ping);
        }
    }

    pub(super) fn on_ping(&mut self, peer: Rank, Counts { sent, transfers }: Counts) {
        self.link(peer).their_transfers = transfers;
        self.link(peer).tell(Record::Pong);
        self.audit(peer, sent);
    }

    pub(super) fn on_pong(&mut self, peer: Rank, Counts { sent, transfers }: Counts) {
        let link = self.link(peer);
        (link.awaits_pong, link.their_transfers) = (false, transfers);
        // A ping that the link's own timer did not send is no round.
        if link.due.is_none() {
            self.go_on_auditing(peer);
            self.audit_paths(peer);
        }
        self.audit(peer, sent);
        self.plan_ping(peer);
    }

    /// Loses the peer unless `awaited` of its messages come.
    pub(super) fn audit(&mut self, peer: Rank, awaited: u64) {
        let link = self.link(peer);
        if matches!(link.phase, Phase::Joined) && link.received < awaited && link.audit.is_none() {
            link.audit = Some(Audit { awaited, seen: link.life(), rounds: 0 });
            self.set_timer(peer, self.membership.timeout / PAUSES);
        }
    }

    fn go_on_auditing(&mut self, peer: Rank) {
        let link = self.link(peer);
        let life = link.life();
        let Some(audit) = &mut link.audit else { return };
        audit.rounds = if life == audit.seen { audit.rounds + 1 } else { 0 };
        audit.seen = life;
        if link.received >= audit.awaited {
            link.audit = None;
        } else if audit.rounds < ROUNDS {
            self.set_timer(peer, self.membership.timeout / PAUSES);
        } else {
            let at = link.socket.as_ref().and_then(Socket::peer_address);
            let at = at.map(|at| format!(" at {}", at.ip())).unwrap_or_default();
            let what = format!("its messages over {} do not arrive", self.greeting.provider());
            let why =
                format!("it answers{at}, but {what}; check the firewall, or {WRONG_INTERFACE}");
            self.fail(peer, why_path_failed(&self.devices[0], why));
        }
    }
}
