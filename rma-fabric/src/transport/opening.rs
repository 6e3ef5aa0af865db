//! Opens the ports of a transport.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use rma_core::Rank;
use rma_core::error::Result;
use rma_core::ranks::RankMap;
use rma_core::transport::{MAX_FRAME, SHORT_FRAME};
use rma_net::bell::Bell;

use super::{FabricTransport, Family, Hosts, SHORTEST_NAP};
use crate::Choice;
use crate::control::{Door, Greeting, Membership};
use crate::ear::Ear;
use crate::ofi::{Offer, Port, Rails, tend_listener};

impl FabricTransport {
    /// Starts to listen. Without `may_sleep`, the provider is spared the upkeep of a wait fd.
    pub fn open(choice: Choice, membership: Membership, may_sleep: bool) -> Result<Self> {
        let ip = choice.control;
        let mut this = Self::without_door(choice, membership.clone(), may_sleep)?;
        let door = this.door.insert(Door::new(membership, &this.bell));
        this.greeting = this.greeting.clone().with_door(door.listen(ip, 0..=0)?);
        Ok(this)
    }

    /// One that listens for nobody, and so has only the links that it adopts.
    pub fn for_outsiders(choice: Choice, timeout: Duration, may_sleep: bool) -> Result<Self> {
        Self::without_door(choice, Membership::none(timeout), may_sleep)
    }

    fn without_door(choice: Choice, membership: Membership, may_sleep: bool) -> Result<Self> {
        let Choice { mut offers, spares, seat, .. } = choice;
        let open = |(rail, offer): (usize, &Offer)| {
            let frame =
                if rail == 0 && offer.summary.is_native_tcp() { MAX_FRAME } else { SHORT_FRAME };
            Port::open(offer, None, membership.size, frame, may_sleep, rail)
        };
        let mut ports = offers.iter().enumerate().map(open).collect::<Result<Vec<_>>>();
        for spare in spares {
            let Err(error) = &ports else { break };
            if let Ok(port) = open((0, &spare)) {
                rma_core::alert!(
                    "rma: {} is used in place of {}: {error}",
                    spare.summary.device(),
                    offers[0].summary.device()
                );
                (offers, ports) = (vec![spare], Ok(vec![port]));
            }
        }
        let devices = offers.iter().map(|offer| offer.summary.device().into()).collect();
        let (rails, rank) = (Rails::new(ports?), membership.rank);
        let family =
            Family::new(offers.swap_remove(0), rails.ports()[0].domain(), membership, may_sleep);
        let mut this = Self::new(family, rails, devices, rank, true)?;
        this.seat = seat;
        Ok(this)
    }

    pub(super) fn new(
        family: Arc<Family>,
        rails: Rails,
        devices: Vec<String>,
        rank: Rank,
        has_own_domain: bool,
    ) -> Result<Self> {
        let (provider, is_software) = (&family.provider.clone(), family.is_software);
        let greetings = rails.ports().iter().map(|port| {
            let name = port.name()?;
            if is_software {
                tend_listener(&name, family.membership.timeout);
            }
            Ok(Greeting::new(rank, provider, port.protocol(), name))
        });
        let mut greetings = greetings.collect::<Result<Vec<_>>>()?;
        Ok(Self {
            name: format!("fabric:{provider}"),
            greeting: greetings.remove(0),
            further_greetings: greetings,
            hosts: Hosts::new(),
            membership: Membership { rank, ..family.membership.clone() },
            family,
            door: None,
            has_own_domain,
            is_software,
            ear: Ear::new(is_software && rails.has_wait_fds()),
            bell: Bell::new(rails.wait_fds())?,
            rails: Some(rails),
            devices,
            seat: None,
            links: RankMap::default(),
            peers: Vec::new(),
            is_in_use: false,
            has_loose_ends: false,
            to_retry: BTreeSet::new(),
            held: None,
            events: VecDeque::new(),
            completions: 0,
            is_refused: false,
            is_retrying: false,
            nap: SHORTEST_NAP,
        })
    }
}
