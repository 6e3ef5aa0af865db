//! Lengths and offsets that do not fit in 32 bits.

use futures::FutureExt;

use crate::support::processes::{Processes, job};
use crate::support::{PATIENCE, attach_sent, other};

const GIB: usize = (1 << 30) / size_of::<u64>();
const LEN: usize = 5 * GIB;

fn counts_up(words: &[u64]) -> bool {
    words.len() == LEN && words.iter().zip(0..).all(|(&word, index)| word == index)
}

#[test]
#[ignore = "uses about 10 GiB of memory"]
fn five_gib_move_whole_and_offsets_above_four_gib_reach_the_right_place() {
    const FAR: usize = 4 * GIB + 12_345;
    let ranks = Processes::ranks(2).env("RMA_HEAP_LIMIT", "6GiB").patience(5 * PATIENCE);
    let outcome = ranks.join(async |world| {
        let (peer, mut data) = (other(&world), world.buf::<u64>(LEN)?);
        if world.rank() == 0 {
            let region = world.expose(data)?;
            peer.send_value(1, region.token()).await?;
            peer.notified(2).await?;
            data = region.revoke().await?;
            assert!(counts_up(&data));
            peer.send(3, data).await?;
        } else {
            let remote = attach_sent::<u64>(&peer, 1).await?;
            data.iter_mut().zip(0..).for_each(|(word, index)| *word = index);
            data = remote.put(0, data).await?;
            data.fill(0);
            data = remote.get(0, data).await?;
            assert!(counts_up(&data));
            assert_eq!(remote.swap(FAR, 1).await?, FAR as u64);
            assert_eq!(remote.slice(FAR..)?.get_vec(0, 2).await?, [1, FAR as u64 + 1]);
            remote.put_notify(FAR, world.buf_from(&[FAR as u64])?, 2).await?;
            data.fill(0);
            assert!(counts_up(&peer.recv_into(3, data).await?));
        }
        world.close().await
    });
    outcome.succeeds();
}

#[test]
#[ignore = "uses about 2 GiB of memory"]
fn small_gets_and_a_barrier_pass_a_put_of_one_gib() {
    job(2, async |world| {
        let (peer, data) = (other(&world), world.buf::<u64>(GIB)?);
        if world.rank() == 1 {
            let region = world.expose(data)?;
            peer.send_value(1, region.token()).await?;
            world.barrier().await?;
            return world.close().await;
        }
        let remote = attach_sent::<u64>(&peer, 1).await?;
        let mut put = remote.put(0, data);
        assert_eq!(remote.get_value(GIB - 1).await?, 0);
        world.barrier().await?;
        assert!((&mut put).now_or_never().is_none(), "they have waited for the put");
        put.await?;
        world.close().await
    });
}
