//! Opens the transports that one rank of a job needs.

use std::sync::Arc;

use rma_core::Rank;
use rma_core::error::{Cause, Result, invalid};
use rma_core::lane::MOST_RANKS;
use rma_core::transport::Transport;
use rma_launch::Member;
use rma_net::Membership;
use rma_shm::{Identity, SharedWords, ShmTransport};
use rma_sim::{Network, SimTransport};

use super::Store;
use super::records::{Card, Job, Record};
use super::routed::Routed;
use crate::engine::base::{self, Routes, new_control};
use crate::engine::driver::Parts;
use crate::memory::Heap;
use crate::progress::{Handle, Opener};
use crate::settings::{LanePolicy, Settings};

/// A rank that listens, and does not yet know where the others are.
pub(super) struct Startup {
    rank: Rank,
    size: Rank,
    job: Job,
    settings: Settings,
    control: SharedWords,
    transports: Transports,
}

enum Transports {
    Plain(Vec<Box<dyn Transport>>),
    Simulated(Box<SimTransport>, Network),
    Routed(Routed),
}

impl Transports {
    fn opener(&self, rank: Rank, policy: LanePolicy) -> Option<Opener> {
        match self {
            Self::Routed(Routed { fabric: Some(fabric), .. }) => {
                let (family, shares_domain) =
                    (fabric.family().clone(), policy != LanePolicy::Dedicated);
                Some(Box::new(move |lane| Ok(Box::new(family.open_lane(lane, shares_domain)?))))
            }
            Self::Simulated(_, network) if !network.is_mapped() => {
                let network = network.clone();
                Some(Box::new(move |lane| Ok(Box::new(SimTransport::lane(&network, rank, lane)))))
            }
            _ => None,
        }
    }
}

impl Startup {
    pub(super) fn open(
        job: Job,
        rank: Rank,
        size: Rank,
        settings: Settings,
        network: Option<&Network>,
    ) -> Result<Self> {
        if size > MOST_RANKS {
            return Err(invalid(format!("a job has at most {MOST_RANKS} ranks, not {size}")));
        }
        let (memory, control) = new_control()?;
        let shm = || {
            let identity =
                Identity { job: u128::from_le_bytes(job.name), secret: job.secret, rank, size };
            ShmTransport::new(identity, memory.clone(), settings.peer_timeout).map(Box::new)
        };
        let transports = if let Some(network) = network {
            Transports::Simulated(
                Box::new(SimTransport::new(network, rank, control)),
                network.clone(),
            )
        } else if job.spans_hosts() || job.only().is_some() {
            let membership =
                Membership { secret: job.secret, rank, size, timeout: settings.peer_timeout };
            let shm = job.only().is_none().then(shm).transpose()?;
            Transports::Routed(Routed::open(&settings, membership, &job, shm)?)
        } else {
            Transports::Plain(vec![shm()?])
        };
        Ok(Self { rank, size, job, settings, control: memory, transports })
    }

    /// The only rank of a job that nobody else will join.
    pub(super) fn alone(job: Job, settings: Settings) -> Result<Self> {
        let transports = Transports::Plain(Vec::new());
        Ok(Self { rank: 0, size: 1, job, settings, control: new_control()?.0, transports })
    }

    /// What peers need to reach this rank, which is nothing within one host.
    pub(super) fn card(&self) -> Vec<u8> {
        match &self.transports {
            Transports::Routed(routed) => routed.card.encode(),
            _ => Vec::new(),
        }
    }

    /// `cards` has those of all ranks, and is asked only for the peers that come to be used.
    pub(super) fn start(
        self,
        cards: Arc<dyn Store>,
        launcher: Option<Arc<Member>>,
        has_siblings: bool,
    ) -> Result<Arc<Handle>> {
        let Self { rank, size, job, settings, control, transports } = self;
        let is_simulated = matches!(transports, Transports::Simulated(..));
        let opener = transports.opener(rank, settings.lane_policy);
        let known = Arc::downgrade(&cards);
        let routes = match transports {
            Transports::Plain(transports) => Routes::new(rank, transports, None),
            Transports::Simulated(simulated, _) => Routes::new(rank, vec![simulated], None),
            Transports::Routed(routed) => {
                let witnesses = [0, job.per_host().unwrap_or(1)].into_iter();
                routed.check(&*cards, witnesses.filter(|&it| it != rank && it < size))?;
                routed.into_routes(rank, cards)
            }
        }?;
        rma_core::log!(debug, rank, size, ?settings, "endpoint open");
        let (hears_of_deaths, heap) =
            (has_siblings || launcher.is_some(), Heap::new(settings.heap_limit));
        let identity = base::Identity {
            rank,
            size,
            per_host: job.per_host().unwrap_or(size),
            lane: 0,
            incarnation: job.incarnation,
            settings,
            heap,
            deferred: Arc::default(),
        };
        let handle = Handle::start(
            Parts {
                identity,
                context: job.context,
                control,
                routes,
                launcher,
                hears_of_deaths,
                is_simulated,
            },
            opener,
        )?;
        if job.spans_hosts() {
            // The launcher's connection must end with the endpoint.
            let host_of = move |rank| {
                Ok(Card::fetch(&*known.upgrade().ok_or(Cause::Closed)?, rank)?
                    .host_name
                    .to_string())
            };
            _ = handle.host_of.set(Arc::new(host_of));
        }
        Ok(handle)
    }
}
