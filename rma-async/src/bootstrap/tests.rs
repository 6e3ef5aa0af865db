//! What starting up asks of a launcher.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use futures::FutureExt;

use super::records::{Card, Door};
use super::*;
use crate::settings::Choices;

const SIZE: Rank = 100_000;

/// A job in which only one rank runs, and all the others are on a host that is not there.
struct Launcher {
    rank: Rank,
    job: Job,
    fetched: Mutex<Vec<(&'static str, Rank)>>,
}

impl Bootstrap for Arc<Launcher> {
    fn rank(&self) -> Rank {
        self.rank
    }

    fn size(&self) -> Rank {
        SIZE
    }

    fn exchange(&mut self, _key: &'static str, _value: &[u8]) -> Result<()> {
        Ok(())
    }

    fn store(&self) -> Arc<dyn Store> {
        self.clone()
    }
}

impl Store for Launcher {
    fn get(&self, rank: Rank, key: &'static str) -> Result<Vec<u8>> {
        self.fetched.lock().unwrap().push((key, rank));
        match key {
            Arrival::KEY => Ok(<Arrival as bytemuck::Zeroable>::zeroed().encode()),
            Job::KEY => Ok(self.job.encode()),
            Card::KEY if rank < 2 => Ok(Card {
                tcp: Door::new("127.0.0.1:1".parse().ok()),
                ..bytemuck::Zeroable::zeroed()
            }
            .encode()),
            _ => Ok(b"from a later release".to_vec()),
        }
    }
}

#[test]
fn a_rank_fetches_the_job_two_witnesses_and_the_addresses_of_the_peers_that_it_uses() {
    let mut choices = Choices { place: Some(crate::ProgressPlace::Manual), ..Choices::default() };
    (choices.fabric.library, choices.fabric.interface) =
        (Some(rma_fabric_stand_in::path()), Some("lo".into()));
    let settings = choices.resolve().unwrap();
    let witnesses = [(Card::KEY, 0), (Card::KEY, 1)];
    for (rank, hosts, witnesses) in
        [(0, &[(Arrival::KEY, 1)][..], &witnesses[1..]), (5, &[], &witnesses)]
    {
        let job = Job::new(&settings, Some(1)).unwrap();
        let mut launcher = Arc::new(Launcher { rank, job, fetched: Mutex::default() });
        let world = crate::World::new(
            run(join_through(&mut launcher, Ok(settings.clone())).unwrap()).unwrap(),
        );
        let (mut closed, deadline) =
            (world.peer(77).unwrap().closed(), Instant::now() + Duration::from_secs(30));
        let error = loop {
            assert!(Instant::now() < deadline);
            if let Some(outcome) = (&mut closed).now_or_never() {
                break outcome.unwrap_err().to_string();
            }
        };
        assert!(error.contains("rank 77 runs another version"), "{error}");
        assert_eq!(
            *launcher.fetched.lock().unwrap(),
            [&[(Arrival::KEY, 0)], hosts, &[(Job::KEY, 0)], witnesses, &[(Card::KEY, 77)]].concat()
        );
    }
}
