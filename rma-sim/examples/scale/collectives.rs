//! Plays the schedules of all ranks of a collective against each other, and counts what they cost.

use rma_core::Rank;
use rma_core::collective::{Meet, Planner, Schedule, Step, is_relayed};
use rma_core::group::Group;

const PER_HOST: Rank = 32;
const MIB: usize = 1 << 20;

/// A name, the bytes that each rank passes or has for each other, and the algorithm.
type Case = (&'static str, usize, fn(Planner, usize, Rank) -> Schedule);

const ALLREDUCE: fn(Planner, usize, Rank) -> Schedule = |it, len, _| it.reduce(None, len, 8);
const BROADCAST: fn(Planner, usize, Rank) -> Schedule =
    |it, len, ranks| it.broadcast(ranks / 3, len);

const CASES: [Case; 10] = [
    ("allreduce", 8, ALLREDUCE),
    ("allreduce", MIB, ALLREDUCE),
    ("broadcast", 8, BROADCAST),
    ("broadcast", 8 * MIB, BROADCAST),
    ("allgather", 8, |it, len, _| it.gather(None, |place| place as usize * len)),
    ("scatter", 8, |it, len, ranks| it.scatter(ranks / 3, len)),
    ("reduce_scatter", 1024, |it, len, _| it.reduce_scatter(len)),
    ("scan", 8, |it, len, _| it.scan(len, true)),
    ("alltoall", 8, alltoall),
    ("alltoall", 1024, alltoall),
];

fn alltoall(planner: Planner, len: usize, ranks: Rank) -> Schedule {
    if is_relayed(len, ranks as usize) {
        planner.relayed_alltoall(len)
    } else {
        planner.alltoall(len)
    }
}

#[derive(Debug, Default)]
struct Cost {
    /// The longest chain of meetings.
    steps: usize,
    /// The most that one rank sends.
    bytes: usize,
    /// The most that the ranks of one host send to other hosts.
    host_messages: usize,
    host_bytes: usize,
}

/// The meetings that a rank holds at once, in its order.
fn stages(schedule: Schedule) -> Vec<Vec<Meet>> {
    let meets: Vec<_> = (schedule.steps.into_iter())
        .filter_map(|step| if let Step::Meet(meet) = step { Some(meet) } else { None })
        .collect();
    meets.split_inclusive(|meet| !meet.joins_next).rev().map(<[Meet]>::to_vec).collect()
}

/// In each step, every pair meets that is ready to. It panics if partners disagree, or wait for ever.
fn cost((_, len, plan): Case, ranks: Rank, per_host: Rank) -> Cost {
    let planner = |rank| Planner::new(&Group::whole(rank, ranks).on_hosts(per_host), false);
    let mut left: Vec<_> = (0..ranks).map(|rank| stages(plan(planner(rank), len, ranks))).collect();
    let (mut steps, mut bytes) = (0, vec![0; ranks as usize]);
    let mut hosts = vec![(0, 0); ranks.div_ceil(per_host) as usize];
    while left.iter().any(|stages| !stages.is_empty()) {
        let due = |rank: Rank| left[rank as usize].last().into_iter().flatten();
        let met = (0..ranks).flat_map(|rank| due(rank).map(move |ours| (rank, *ours)));
        let met: Vec<_> = met
            .filter(|(rank, ours)| {
                due(ours.partner).find(|theirs| theirs.partner == *rank).is_some_and(|theirs| {
                    assert_eq!(
                        (ours.give.len(), ours.is_walk),
                        (theirs.take.len(), theirs.is_walk)
                    );
                    true
                })
            })
            .collect();
        assert!(!met.is_empty(), "the ranks wait for each other");
        for (rank, Meet { partner, give, .. }) in met {
            bytes[rank as usize] += give.len();
            if rank / per_host != partner / per_host {
                let (messages, bytes) = &mut hosts[(rank / per_host) as usize];
                (*messages, *bytes) = (*messages + 1, *bytes + give.len());
            }
            let stages = &mut left[rank as usize];
            stages.last_mut().expect("it has met").retain(|meet| meet.partner != partner);
            stages.pop_if(|stage| stage.is_empty());
        }
        steps += 1;
    }
    let most = |counts: &mut dyn Iterator<Item = usize>| counts.max().unwrap_or(0);
    Cost {
        steps,
        bytes: most(&mut bytes.into_iter()),
        host_messages: most(&mut hosts.iter().map(|host| host.0)),
        host_bytes: most(&mut hosts.iter().map(|host| host.1)),
    }
}

pub fn report(ranks: Rank) {
    println!(
        "| {ranks} ranks, {PER_HOST} to a host | bytes | steps | bytes sent by a rank | messages that leave a host | bytes that leave a host |"
    );
    println!("|---|---|---|---|---|---|");
    for case @ (name, len, _) in CASES {
        let Cost { steps, bytes, host_messages, host_bytes } = cost(case, ranks, PER_HOST);
        println!("| `{name}` | {len} | {steps} | {bytes} | {host_messages} | {host_bytes} |");
    }
}

#[test]
fn partners_agree_on_every_size_and_placement() {
    let _turn = crate::TURN.lock();
    for (ranks, per_host) in (1..40).flat_map(|ranks| [1, 2, 3, 8, 64].map(|it| (ranks, it))) {
        CASES
            .into_iter()
            .for_each(|case| assert!(cost(case, ranks, per_host).steps > 0 || ranks == 1));
    }
}

#[test]
fn four_thousand_ranks_take_the_steps_and_send_the_bytes_of_their_algorithms() {
    let _turn = crate::TURN.lock();
    let [short_sum, long_sum, short_cast, long_cast, .., relayed, _] = CASES;
    let on_one_host = |case| cost(case, 4096, 4096);
    assert!([short_sum, short_cast, relayed].into_iter().all(|case| on_one_host(case).steps == 12));
    assert_eq!(on_one_host(relayed).bytes, 12 * 2048 * 8);
    let Cost { steps, bytes, .. } = on_one_host(long_sum);
    assert!(steps == 24 && bytes < 2 * MIB);
    let Cost { steps, bytes, .. } = on_one_host(long_cast);
    assert!(steps == 64 + 11 && bytes <= 75 * MIB / 8);

    // Each of the 128 hosts takes part in seven rounds, with one of its ranks.
    let on_hosts = |case| cost(case, 4096, PER_HOST);
    let Cost { steps, host_messages, .. } = on_hosts(short_sum);
    assert_eq!((steps, host_messages), (5 + 7 + 5, 7));
    assert!(on_hosts(long_sum).host_bytes < 2 * MIB);
    assert!(on_hosts(long_cast).host_bytes <= 70 * MIB / 8);
    assert!(cost(short_sum, 3000, 24).steps <= 2 * 12);
    assert!(cost(CASES[9], 512, 512).steps <= 9 + 512 / 8);
}
