//! Which of the stand-in's NICs a rank takes, and what it asks of each provider.

use std::time::Duration;

use futures::executor::block_on;
use rma_async::{ErrorKind, ProgressMode, Result, Transport, World};
use rma_fabric_stand_in::{counts, unplug};

use crate::hosts::join_all;
use crate::registrations::stand_in;
use crate::support::processes::{Outcome, Processes, alone, alone_async};
use crate::support::{MIB, assert_fails, cases, other, pair};

const RAILS: [&str; 2] = ["mlx5_0", "mlx5_1"];

/// The NICs by which `world` reaches the next rank.
async fn nics(world: &World) -> Result<Vec<String>> {
    let peer = world.peer((world.rank() + 1) % world.size())?;
    peer.alloc::<u8>(1).await?;
    Ok(peer.interfaces())
}

fn with_only(present: &str, body: impl Future<Output = Result<()>>) -> Outcome {
    let outcome = Processes::one().env("STAND_IN_NICS", present).run(|| block_on(body).unwrap());
    outcome.succeeds();
    outcome
}

fn eight_ranks_use_each_of_four_nics_twice(provider: &str, prefix: &str) {
    alone_async(async {
        let (worlds, mut used) = (stand_in(provider).local(8)?, Vec::new());
        for world in &worlds {
            used.extend(nics(world).await?);
        }
        used.sort();
        assert_eq!(used, [0, 0, 1, 1, 2, 2, 3, 3].map(|number| format!("{prefix}{number}")));
        Ok(())
    });
}

cases! { eight_ranks_use_each_of_four_nics_twice:
    eight_ranks_use_each_of_four_efa_devices_twice("efa", "rdmap");
    eight_ranks_use_each_of_four_infiniband_ports_twice_and_no_other_port("verbs", "mlx5_");
}

/// A host's ranks are processes, so the 255 domains of a NIC leave 128 ranks one each.
#[test]
fn a_rank_keeps_one_domain_of_cxi_so_128_fit() {
    alone(|| {
        let limit = rustix::process::getrlimit(rustix::process::Resource::Nofile);
        let raised = rustix::process::Rlimit { current: limit.maximum, ..limit };
        rustix::process::setrlimit(rustix::process::Resource::Nofile, raised).unwrap();
        for ranks in [1, 1, 128] {
            let _worlds = stand_in("cxi").local(ranks).unwrap();
            assert_eq!(counts("cxi").open_domains, ranks);
        }
    });
}

#[test]
fn iwarp_is_refused_with_the_reason() {
    let _ = with_only("iwarp", async {
        assert_fails(stand_in("verbs").local(2), ErrorKind::InvalidInput, "it is iWARP");
        Ok(())
    });
}

#[test]
fn a_nic_that_cannot_be_opened_gives_way_to_the_next_with_a_warning() {
    let outcome = with_only("front,broken", async {
        assert_eq!(nics(&pair(stand_in("verbs"))[0]).await?, ["front"]);
        Ok(())
    });
    outcome.says("front is used in place of broken");
}

#[test]
fn efa_reads_with_the_device_and_gives_a_wait_fd() {
    alone_async(async {
        let [origin, _target] = pair(stand_in("efa"));
        other(&origin).alloc::<u8>(MIB).await?.get(0, origin.buf(MIB)?).await?;
        let counts = counts("rdmap");
        assert_eq!((counts.transferred_bytes, counts.emulated_reads, counts.wait_fds), (MIB, 0, 2));
        Ok(())
    });
}

#[test]
fn a_rank_that_sleeps_answers_though_its_providers_wait_fd_never_fires() {
    alone_async(async {
        let [origin, _target] = pair(stand_in("psm3").progress_mode(ProgressMode::Interrupt));
        let word = other(&origin).alloc::<u64>(1).await?;
        for count in 0..20 {
            std::thread::sleep(Duration::from_millis(10));
            assert_eq!(word.fetch_add(0, 1).await?, count);
        }
        Ok(())
    });
}

#[test]
fn large_transfers_and_sets_of_pages_are_striped_over_the_listed_nics() {
    const LEN: usize = 16 * MIB;
    alone_async(async {
        let [origin, target] = pair(stand_in("verbs").interface(" mlx5_0, MLX5_1 "));
        assert_eq!(nics(&origin).await?, RAILS);
        let data: Vec<u8> = (0..LEN).map(|index| (index % 251) as u8).collect();
        let pool = target.endpoint().pool(vec![0u8; 2 * LEN], MIB / 16)?;
        let pages = target.expose(pool.take((0..pool.len()).step_by(2))?)?;
        let block = other(&origin).alloc::<u8>(LEN).await?;
        for remote in [&*block, &other(&origin).attach(pages.token()).await?] {
            let before = RAILS.map(|rail| counts(rail).transferred_bytes);
            remote.put(0, origin.buf_from(&data)?).await?;
            assert!(*remote.get(0, origin.buf(LEN)?).await? == data);
            for (rail, before) in RAILS.into_iter().zip(before) {
                assert!(counts(rail).transferred_bytes - before >= LEN / 8, "{rail} is idle");
            }
        }
        Ok(())
    });
}

#[test]
fn a_rail_that_carries_nothing_costs_its_peer_and_is_named() {
    alone_async(async {
        let builder = stand_in("verbs").interface(RAILS.join(","));
        let [origin, _target] = pair(builder.peer_timeout(Duration::from_secs(2)));
        let remote = other(&origin).alloc::<u8>(8 * MIB).await?;
        let buffer = remote.get(0, origin.buf(8 * MIB)?).await?;
        unplug(RAILS[1]);
        assert_fails(
            remote.get(0, buffer).await.map_err(Into::into),
            ErrorKind::PeerLost,
            RAILS[1],
        );
        Ok(())
    });
}

#[test]
fn providers_that_cannot_talk_are_an_error_at_start_that_names_the_hosts() {
    alone(|| {
        let on = |host, provider| stand_in(provider).host_id(host).transport(Transport::Auto);
        for world in join_all(vec![on("left", "efa"), on("right", "cxi")]) {
            for words in ["host left", "host right", "efa", "cxi", "RMA_PROVIDER"] {
                assert_fails(world.as_ref().map_err(Clone::clone), ErrorKind::InvalidInput, words);
            }
        }
    });
}

#[test]
fn an_interface_that_one_host_lacks_is_an_error_at_start_that_names_the_host() {
    alone(|| {
        let on = |host, list| stand_in("verbs").host_id(host).interface(list);
        for world in join_all(vec![on("left", "mlx5_0"), on("right", "mlx5_0,mlx5_9")]) {
            let error = world.unwrap_err().to_string();
            assert!(error.contains("host right") && error.contains("RMA_INTERFACE"), "{error}");
        }
    });
}
