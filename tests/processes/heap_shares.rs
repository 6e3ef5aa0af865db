//! The ranks of a host divide the default limit of the heap among them. One that is set holds for each.

use rma_async::{Endpoint, World};

use crate::hosts::{join_all, worlds_on_hosts};
use crate::support::MIB;
use crate::support::processes::{Processes, alone};

fn limit(world: &World) -> usize {
    world.endpoint().stats().heap_limit()
}

/// What an endpoint in no job has.
fn whole() -> usize {
    Endpoint::new().unwrap().stats().heap_limit()
}

#[test]
fn launched_ranks_have_equal_shares() {
    let outcome = Processes::ranks(4).join(async |world| {
        assert_eq!(limit(&world), whole() / 4);
        world.close().await
    });
    outcome.succeeds();
}

#[test]
fn ranks_within_a_process_have_equal_shares_however_they_join() {
    alone(|| {
        let on_two_hosts = World::builder().provider("tcp").interface("lo");
        for worlds in [
            World::local(3),
            World::simulated(3, 0),
            join_all(vec![World::builder(); 3]).into_iter().collect(),
            // Whatever they call their hosts, they use the memory of this one.
            worlds_on_hosts(on_two_hosts, 3, |rank| rank % 2),
        ] {
            assert_eq!(worlds.unwrap().iter().map(limit).collect::<Vec<_>>(), [whole() / 3; 3]);
        }
    });
}

#[test]
fn a_limit_that_is_set_is_not_divided() {
    alone(|| {
        let set = World::builder().heap_limit(8 * MIB);
        assert_eq!(limit(&set.clone().local(4).unwrap()[3]), 8 * MIB);
        let worlds = join_all(vec![set, World::builder()]);
        let limits: Vec<_> = worlds.iter().map(|world| limit(world.as_ref().unwrap())).collect();
        assert_eq!(limits, [8 * MIB, whole() / 2]);
    });
}
