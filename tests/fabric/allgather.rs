//! Worlds made through the program's own allgather, and on several hosts.

use futures::executor::block_on;
use futures::future::try_join_all;
use rma_async::{Builder, ErrorKind, Transport, World};

use crate::hosts::{join_all, worlds_on_hosts};
use crate::support::processes::alone;
use crate::support::{assert_fails, assert_lost, cases, other};

fn auto() -> Builder {
    World::builder().transport(Transport::Auto).interface("lo")
}

#[test]
fn ranks_share_memory_within_a_host_and_use_the_fabric_between_hosts() {
    alone(|| {
        let worlds = worlds_on_hosts(auto(), 4, |rank| rank / 2).unwrap();
        let counter = worlds[0].expose(worlds[0].buf::<u64>(1).unwrap()).unwrap();
        std::thread::scope(|scope| {
            for (world, token) in worlds.iter().map(|world| (world, counter.token())) {
                scope.spawn(move || {
                    let owner = world.peer(0).unwrap();
                    let counter = block_on(owner.attach(token)).unwrap();
                    block_on(try_join_all((0..5_000).map(|_| counter.fetch_add(0, 1)))).unwrap();
                    let expected = ["self", "shm", "fabric:tcp", "fabric:tcp"][world.rank()];
                    assert!(owner.transport_name().unwrap().starts_with(expected));
                    assert!(world.endpoint().transport_name().starts_with("shm+fabric:tcp"));
                });
            }
        });
        assert_eq!(*block_on(counter.revoke()).unwrap(), [20_000]);
        block_on(try_join_all(worlds.into_iter().map(World::close))).unwrap();
    });
}

/// Rank 1 of three, each on a host of its own, has `settings`.
fn fails_on_every_rank(settings: fn(Builder) -> Builder, kind: ErrorKind, words: &str) {
    alone(|| {
        let builders =
            vec![auto().host_id("a"), settings(auto().host_id("b")), auto().host_id("c")];
        let [zero, one, two] = join_all(builders).try_into().unwrap();
        assert_fails(one, kind, words);
        for other in [zero, two] {
            assert_fails(other.clone(), ErrorKind::Bootstrap, "rank 1 has failed");
            assert_fails(other, ErrorKind::Bootstrap, words);
        }
    });
}

cases! { fails_on_every_rank:
    one_bad_setting_fails_every_rank(|b| b.queue_limit(0), ErrorKind::InvalidInput, "RMA_QUEUE_LIMIT");
    one_missing_library_fails_every_rank(|b| b.libfabric("/no/such/file"), ErrorKind::Bootstrap, "/no/such/file");
    libfabrics_shared_memory_cannot_span_hosts(|b| b.provider("shm"), ErrorKind::InvalidInput, "another host");
    shared_memory_alone_cannot_span_hosts(|b| b.transport(Transport::Shm), ErrorKind::InvalidInput, "set it to auto");
}

#[test]
fn an_allgather_that_fails_or_misplaces_is_an_error() {
    alone(|| {
        let (builder, kind) = (World::builder(), ErrorKind::Bootstrap);
        assert_fails(
            builder.clone().init_with_allgather(0, 2, |_, _| Err("no route".into())),
            kind,
            "no route",
        );
        assert_fails(
            builder.clone().init_with_allgather(0, 2, |_, _| Ok(())),
            kind,
            "bytes of rank 0",
        );
        for (rank, size) in [(2, 2), (0, 0), (0, usize::MAX)] {
            assert_fails(
                builder.clone().init_with_allgather(rank, size, |_, _| unreachable!()),
                ErrorKind::InvalidInput,
                "no rank",
            );
        }
    });
}

#[test]
fn ranks_on_different_providers_are_told_so() {
    alone(|| {
        let builder = World::builder().libfabric(rma_fabric_stand_in::path());
        for world in join_all(vec![builder.clone().provider("efa"), builder.provider("cxi")])
            .iter()
            .flatten()
            .collect::<Vec<_>>()
        {
            let error = block_on(other(world).closed()).unwrap_err();
            assert!(
                ["efa", "cxi", "RMA_PROVIDER"].iter().all(|word| error.to_string().contains(word)),
                "{error}"
            );
            assert_lost(Err::<(), _>(error), 1 - world.rank());
        }
    });
}
