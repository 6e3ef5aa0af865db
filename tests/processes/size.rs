//! Lengths and offsets that do not fit in 32 bits.

use futures::FutureExt;

use crate::support::processes::{Processes, job};
use crate::support::{PATIENCE, attach_sent, other};

const GIB: usize = (1 << 30) / size_of::<u64>();
const LEN: usize = 5 * GIB;

/// Words count up within a block, but for the first, which has its number. So a block is one copy or
/// comparison, which is fast without optimising. It is prime, so that an offset cut to 32 bits shows.
const BLOCK: usize = 65_521;

fn count_up(words: &mut [u64]) {
    let model: Vec<u64> = (0..BLOCK as u64).collect();
    for (block, number) in words.chunks_mut(BLOCK).zip(0..) {
        block.copy_from_slice(&model[..block.len()]);
        block[0] = number;
    }
}

fn clear(words: &mut [u64]) {
    let zeros = vec![0; BLOCK];
    words.chunks_mut(BLOCK).for_each(|block| block.copy_from_slice(&zeros[..block.len()]));
}

fn counts_up(words: &[u64]) -> bool {
    let model: Vec<u64> = (0..BLOCK as u64).collect();
    let is_right =
        |(block, number): (&[u64], u64)| block[0] == number && block[1..] == model[1..block.len()];
    words.len() == LEN && words.chunks(BLOCK).zip(0..).all(is_right)
}

#[test]
#[ignore = "uses about 10 GiB of memory"]
fn five_gib_move_whole_and_offsets_above_four_gib_reach_the_right_place() {
    const FAR: usize = 4 * GIB + 12_345;
    const WORD: u64 = (FAR % BLOCK) as u64;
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
            count_up(&mut data);
            data = remote.put(0, data).await?;
            clear(&mut data);
            data = remote.get(0, data).await?;
            assert!(counts_up(&data));
            assert_eq!(remote.swap(FAR, 1).await?, WORD);
            assert_eq!(remote.slice(FAR..)?.get_vec(0, 2).await?, [1, WORD + 1]);
            remote.put_notify(FAR, world.buf_from(&[WORD])?, 2).await?;
            clear(&mut data);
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
