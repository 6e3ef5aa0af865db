//! Stripes a link's transfers over the rails that both sides have, and notices a rail that carries nothing.

use rma_core::Rank;
use rma_core::error::Result;
use rma_core::lane;
use rma_core::transport::{Post, Transfer};
use rma_net::socket::{WRONG_INTERFACE, why_path_failed};

use super::FabricTransport;
use super::auditing::ROUNDS;
use crate::control::{Greeting, Record};
use crate::link::Link;
use crate::ofi::{Address, Refused, Work};

/// A link's share of one rail.
pub(crate) struct Path {
    pub(super) address: Address,
    /// The bytes of the transfers that the provider has.
    bytes: usize,
    /// The provider has refused the last transfer, as it does while it connects, and no ping has been answered since.
    is_refused: bool,
    /// Pings in a row that have been answered while the path had work and finished none.
    stalls: u32,
}

impl Path {
    fn new(address: Address) -> Self {
        Self { address, bytes: 0, is_refused: false, stalls: 0 }
    }

    pub(super) fn is_busy(&self) -> bool {
        self.bytes > 0 || self.is_refused
    }
}

impl Link {
    #[inline]
    pub(super) fn on_path_ended(&mut self, work: Work) {
        if let (Some(path), Some((_, len))) = (self.paths.get_mut(work.rail), work.transfer) {
            (path.bytes, path.stalls) = (path.bytes - len, 0);
        }
    }
}

impl FabricTransport {
    /// Tells a peer that has joined of our further rails. A lane has none to meet them with.
    pub(super) fn offer_rails(&self, peer: Rank, token: u64) {
        let Some(link) = self.links.get(peer).filter(|_| !lane::is_remote_lane(peer)) else {
            return;
        };
        for greeting in &self.further_greetings {
            let record = Record::Rail(greeting.signed(
                [link.alias, peer],
                link.token,
                &link.secret,
                Some(token),
            ));
            link.socket.iter().for_each(|socket| socket.send(&record));
        }
    }

    /// Pairs the peer's next rail with ours, if we have one.
    pub(super) fn on_rail(&mut self, peer: Rank, theirs: &Greeting) {
        let link = self.link(peer);
        let (rail, Some(route)) = (link.paths.len().max(1), link.route) else { return };
        let Some(ours) = self.further_greetings.get(rail - 1) else { return };
        let is_alike = ours.protocol == theirs.protocol;
        match is_alike.then(|| self.rails().port(rail).insert(theirs.name)).flatten() {
            Some(address) => {
                let link = self.link(peer);
                if link.paths.is_empty() {
                    link.paths.push(Path { bytes: link.bytes, ..Path::new(route.address) });
                }
                link.paths.push(Path::new(address));
            }
            None => self.fail_path(
                peer,
                rail,
                &format!("its address is of another kind; {WRONG_INTERFACE}"),
            ),
        }
    }

    /// `why`, with the name of the rail if there are several.
    pub(super) fn on_path(&self, rail: usize, why: &str) -> String {
        match &self.devices[..] {
            [_] => why.into(),
            devices => why_path_failed(&devices[rail], why),
        }
    }

    fn fail_path(&mut self, peer: Rank, rail: usize, why: &str) {
        self.fail(peer, self.on_path(rail, why));
    }

    /// Posts a transfer on the rail that has the least in flight. One that is refused is tried there again, so that no rail stays half connected.
    ///
    /// # Safety
    ///
    /// As for `Rdma::transfer`.
    #[allow(unsafe_code)]
    #[inline]
    pub(super) unsafe fn post_transfer(
        &mut self,
        peer: Rank,
        transfer: Transfer<'_>,
    ) -> Result<Post> {
        let len = transfer.local.len;
        let paths = self.links.get(peer).map_or(&[][..], |link| &link.paths);
        let freest =
            paths.iter().enumerate().min_by_key(|(_, path)| (!path.is_refused, path.bytes));
        let (rail, address) = freest.map_or((0, None), |(rail, path)| (rail, Some(path.address)));
        let mut is_refused = false;
        let post = self.post(peer, rail, len, |rails, route| {
            // SAFETY: the caller's promise is passed on.
            let post =
                unsafe { rails.transfer(rail, address.unwrap_or(route.address), peer, transfer) };
            post.inspect_err(|refused| is_refused = matches!(refused, Refused::ForNow))
        })?;
        if address.is_some() {
            let path = &mut self.link(peer).paths[rail];
            path.is_refused |= is_refused;
            if post == Post::InFlight {
                (path.bytes, path.is_refused) = (path.bytes + len, false);
            }
            self.plan_ping(peer);
        }
        Ok(post)
    }

    /// Counts a ping that has been answered. Messages go on the first rail, so their audit says nothing of the others.
    pub(super) fn audit_paths(&mut self, peer: Rank) {
        let paths = &mut self.link(peer).paths;
        for path in paths.iter_mut() {
            path.stalls = if path.is_busy() { path.stalls + 1 } else { 0 };
            path.is_refused = false;
        }
        if let Some(rail) = paths.iter().position(|path| path.stalls > ROUNDS) {
            let why = format!(
                "it answers, but no transfer ends; check the firewall, or {WRONG_INTERFACE}"
            );
            self.fail_path(peer, rail, &why);
        }
    }
}
