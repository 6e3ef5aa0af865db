//! What transfers cost in registrations on the stand-in's providers, and when those end.

use rma_async::{Builder, Frozen, Result, World};
use rma_fabric_stand_in::counts;

use crate::support::processes::alone_async;
use crate::support::{MIB, cases, other, pair};

pub fn stand_in(provider: &str) -> Builder {
    World::builder().libfabric(rma_fabric_stand_in::path()).provider(provider)
}

/// The registrations that `work` makes in this process.
async fn cost(work: impl Future<Output = Result<()>>) -> usize {
    let before = counts("").registrations;
    work.await.unwrap();
    counts("").registrations - before
}

fn transfers_cost_no_registration_after_the_first(provider: &str) {
    const LEN: usize = 32 << 10;
    alone_async(async {
        let [origin, target] = pair(stand_in(provider));
        let remote = other(&origin).alloc::<u8>(MIB).await?;
        let (mut buffer, mut small) = (Some(origin.buf(LEN)?), Some(origin.buf(8)?));
        let mut messages = Some((origin.buf::<u8>(MIB)?, target.buf::<u8>(MIB)?));
        let frozen = Frozen::from(vec![7; LEN]);
        let mut rounds = async |puts, others| {
            for _ in 0..puts {
                buffer = Some(remote.put(0, buffer.take().unwrap()).await?);
            }
            for _ in 0..others {
                remote.put(0, frozen.clone()).await?;
                small = Some(remote.get(0, small.take().unwrap()).await?);
                let (sent, room) = messages.take().unwrap();
                let receive = other(&target).recv_into(1, room);
                messages =
                    Some((other(&origin).send(1, sent).await?, receive.await?.into_buffer()));
            }
            Ok(())
        };
        assert!(cost(rounds(1, 1)).await <= 8);
        assert_eq!(cost(rounds(10_000, 100)).await, 0);
        assert_eq!(*small.unwrap(), [7; 8]);
        Ok(())
    });
}

cases! { transfers_cost_no_registration_after_the_first:
    transfers_on_efa_cost_no_registration_after_the_first("efa");
    transfers_on_cxi_cost_no_registration_after_the_first("cxi");
    transfers_on_verbs_cost_no_registration_after_the_first("verbs");
}

fn a_region_is_registered_once_for_eight_peers(provider: &str) {
    alone_async(async {
        let worlds = stand_in(provider).local(9)?;
        let owners = worlds[1..].iter().map(|world| world.peer(0)).collect::<Result<Vec<_>>>()?;
        for owner in &owners {
            owner.alloc::<u64>(1).await?.put_value(0, 1).await?;
        }
        let (region, mut remotes) = (worlds[0].expose(worlds[0].buf::<u64>(8)?)?, Vec::new());
        let attaching = async {
            for (index, owner) in owners.iter().enumerate() {
                remotes.push(owner.attach(region.token()).await?);
                remotes[index].put_value(index, index as u64).await?;
            }
            Ok(())
        };
        assert_eq!(cost(attaching).await, 1);
        assert_eq!(*region.revoke().await?, [0, 1, 2, 3, 4, 5, 6, 7]);
        Ok(())
    });
}

cases! { a_region_is_registered_once_for_eight_peers:
    a_region_on_efa_is_registered_once_for_eight_peers("efa");
    a_region_on_cxi_is_registered_once_for_eight_peers("cxi");
    a_region_on_verbs_is_registered_once_for_eight_peers("verbs");
}

#[test]
fn small_transfers_need_no_registration_even_from_new_memory() {
    alone_async(async {
        let [origin, _target] = pair(stand_in("efa"));
        let remote = other(&origin).alloc::<u8>(4096).await?;
        let round = async |value| {
            remote.put(0, Frozen::from(vec![value; 4096])).await?;
            assert_eq!(remote.get_vec(0, 4096).await?, [value; 4096]);
            Ok(())
        };
        round(0).await?;
        for value in 1..100 {
            assert_eq!(cost(round(value)).await, 0);
        }
        Ok(())
    });
}

#[test]
fn memory_that_goes_back_to_the_system_is_registered_no_more() {
    /// More than the heap keeps once it is freed.
    const HUGE: usize = 192 * MIB;
    alone_async(async {
        let [origin, _target] = pair(stand_in("verbs"));
        let remote = other(&origin).alloc::<u8>(MIB).await?;
        remote.put_value(0, 0).await?;
        let registered = || counts("").registered_bytes;
        let before = registered();
        let frozen = remote.put(0, Frozen::from(vec![1; MIB])).await?;
        assert_eq!(registered(), before + MIB);
        drop(frozen);
        assert_eq!(registered(), before);

        // How much of the heap is registered with the end of this buffer depends on `ulimit -l`.
        let mut buffer = origin.buf(HUGE)?;
        let end = remote.put(0, buffer.split_off(HUGE - MIB)?).await?;
        assert!(registered() >= before + MIB);
        drop((buffer, end));
        assert_eq!(registered(), before);
        Ok(())
    });
}
