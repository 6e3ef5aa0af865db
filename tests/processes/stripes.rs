//! A rank that stops or dies in the middle of an accumulate, with its stripe lock taken.

use std::time::Duration;

use rma_async::{ErrorKind, Reduction, Remote, Result, World};
use tokio::time::timeout;

use crate::support::kernel::{KILLED, kill, resume, stop};
use crate::support::processes::Processes;
use crate::support::{assert_lost, cases};

const OWNER: usize = 0;
const VICTIM: usize = 1;
const ADDER: usize = 2;
/// Two stripes, so that an accumulate that the second holds up is half done.
const LEN: usize = 16_384;
const LAST: usize = LEN - 1;
const QUEUE: usize = 1000;

/// Adds ones until told not to, and returns how many.
async fn accumulate(world: &World, sums: &Remote<u64>) -> Result<u64> {
    let (mut ones, mut count) = (world.buf_from(&[1; LEN])?, 0);
    let mut enough = world.notified(1);
    while futures::poll!(&mut enough).is_pending() {
        for _ in 0..100 {
            ones = sums.accumulate(0, ones, Reduction::SUM).await?;
            count += 1;
        }
    }
    Ok(count)
}

/// Stops the victim inside the last stripe. The adder does not do this, because its adds would wait for its own load.
async fn stop_in_the_stripe(world: &World, sums: &Remote<u64>) -> Result<()> {
    let pid = world.peer(VICTIM)?.recv_value(2).await?;
    let load = loop {
        stop(pid);
        let mut load = sums.load(LAST);
        if timeout(Duration::from_millis(50), &mut load).await.is_err() {
            break load;
        }
        resume(pid);
        std::thread::sleep(Duration::from_millis(1));
    };
    world.peer(ADDER)?.send_value(2, pid).await?;
    load.await.map(drop)
}

/// Adds in every way while the victim is stopped, and returns how many times.
async fn add_behind_the_stripe(world: &World, sums: &Remote<u64>, dies: bool) -> Result<u64> {
    let pid = world.peer(OWNER)?.recv_value(2).await?;
    let (ones, before) = (|| world.buf_from(&[1; LEN]), sums.get_value(0).await?);
    let mut batch = world.peer(OWNER)?.batch();
    let across = batch.get_accumulate(sums, LEN / 2 - 20, &[0; 40], Reduction::SUM)?;
    batch.accumulate(sums, 0, &[1; LEN], Reduction::SUM)?;
    let all = async {
        let owned = async { Ok(sums.get_accumulate(0, ones()?, Reduction::SUM).await?) };
        let copied = sums.accumulate_slice(0, &[1; LEN], Reduction::SUM);
        futures::try_join!(batch.finish(), owned, copied, sums.load(LAST))
    };
    let mut all = std::pin::pin!(all);
    assert!(timeout(Duration::from_millis(50), &mut all).await.is_err());
    let owner = world.peer(OWNER)?;
    let refusal =
        (0..QUEUE).find_map(|_| owner.batch().accumulate(sums, LAST, &[0], Reduction::SUM).err());
    assert_eq!(refusal.map(|error| error.kind()), Some(ErrorKind::QueueFull));
    if dies {
        kill(pid)
    } else {
        resume(pid)
    }

    let ((replies, fetched, ..), mut seen) = (all.await?, [0; 40]);
    replies.read(across, &mut seen)?;
    assert_eq!(seen[..20], [before; 20]);
    assert!(seen.iter().chain(&*fetched).all(|&old| old + 1 >= before), "a reply is misplaced");
    if !dies {
        let theirs = world.peer(VICTIM)?.alloc::<u8>(0).await?;
        theirs.put_notify(0, world.buf(0)?, 1).await?;
    }
    Ok(3)
}

fn others_wait_and_lose_nothing(dies: bool, offload_threshold: &str) {
    let ranks = Processes::ranks(3).keep_going().env("RMA_OFFLOAD_THRESHOLD", offload_threshold);
    let outcome = ranks.env("RMA_QUEUE_LIMIT", QUEUE).join(async |world| {
        let region = world.expose(world.buf::<u64>(LEN)?)?;
        let token = world.broadcast_value(OWNER, region.token()).await?;
        let sums = world.peer(OWNER)?.attach(token).await?;
        let added = match world.rank() {
            OWNER => stop_in_the_stripe(&world, &sums).await.map(|()| 0)?,
            VICTIM => {
                world.peer(OWNER)?.send_value(2, std::process::id()).await?;
                accumulate(&world, &sums).await?
            }
            _ => add_behind_the_stripe(&world, &sums, dies).await?,
        };
        if dies {
            assert_lost(world.peer(VICTIM)?.closed().await, VICTIM);
            // The victim's last accumulate has reached some elements and not others.
            if world.rank() != OWNER {
                let all = sums.get_vec(0, LEN).await?;
                assert!(all.iter().all(|sum| sum.abs_diff(all[0]) <= 1));
            }
            assert_lost(world.close().await, VICTIM);
            return Ok(());
        }
        let total = world.allreduce_value(added, Reduction::SUM).await?;
        assert!(sums.get_vec(0, LEN).await? == [total; LEN]);
        world.barrier().await?;
        world.close().await
    });
    if dies { outcome.ends(KILLED, 2) } else { outcome.succeeds() }
}

cases! { others_wait_and_lose_nothing:
    what_waits_at_the_stripe_of_a_stopped_rank_is_done_once(false, "256k");
    so_is_an_accumulate_that_runs_in_the_background(false, "128k");
    a_stripe_does_not_outlive_the_rank_that_died_holding_it(true, "256k");
}
