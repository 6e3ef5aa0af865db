//! The owner applies every byte, so memory comes back at once and in place, whatever the peer does.
//!
//! Both ranks are driven by hand, so one that is not driven is as good as stopped.

use futures::FutureExt;
use rma_async::{Buf, ErrorKind, ProgressPlace, Region, Remote, World};

use crate::support::processes::alone;
use crate::support::{MIB, assert_lost, cases, drive, other, pair};

/// More than the sockets hold.
const LEN: usize = 64 * MIB;

struct Rig {
    origin: World,
    owner: World,
    region: Region<Buf<u8>>,
    address: *const u8,
    remote: Remote<u8>,
}

fn filled(world: &World, byte: u8) -> Buf<u8> {
    let mut buffer = world.buf(LEN).unwrap();
    buffer.fill(byte);
    buffer
}

fn take_turns(worlds: [&World; 2], turns: usize) {
    (0..turns).for_each(|_| worlds.iter().for_each(|world| _ = world.endpoint().progress()));
}

impl Rig {
    fn new() -> Self {
        let [origin, owner] = pair(World::builder().progress_place(ProgressPlace::Manual));
        let memory = filled(&owner, 1);
        let (address, region) = (memory.as_ptr(), owner.expose(memory).unwrap());
        let remote = drive(&owner, other(&origin).attach(region.token()));
        Self { origin, owner, region, address, remote }
    }

    /// A transfer of a buffer of twos that is part of the way through.
    fn start(&self, is_put: bool) -> rma_async::Transfer<Buf<u8>> {
        let buffer = filled(&self.origin, 2);
        let transfer = if is_put { self.remote.put(0, buffer) } else { self.remote.get(0, buffer) };
        take_turns([&self.origin, &self.owner], 20);
        transfer
    }
}

fn a_revoke_takes_effect_at_once(is_put: bool) {
    alone(|| {
        let rig = Rig::new();
        let transfer = rig.start(is_put);
        let mut memory = rig.region.revoke().now_or_never().expect("it waits for nothing").unwrap();
        assert_eq!((memory.as_ptr(), memory[LEN - 1]), (rig.address, 1));
        memory.fill(3);
        let failed = drive(&rig.owner, transfer.map(Ok::<_, ()>)).unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Revoked);
        assert!(
            !failed.into_buffer().unwrap().contains(&3) && memory.iter().all(|&byte| byte == 3)
        );
        drive(&rig.owner, other(&rig.origin).alloc::<u8>(1));
    });
}

cases! { a_revoke_takes_effect_at_once:
    no_byte_of_a_put_lands_after_a_revoke(true);
    a_get_sees_nothing_of_the_memory_after_a_revoke(false);
}

fn a_disconnect_gives_all_memory_back(is_put: bool) {
    alone(|| {
        let rig = Rig::new();
        let transfer = rig.start(is_put);
        other(&rig.origin).disconnect();
        let failed = transfer.now_or_never().expect("it waits for nothing").unwrap_err();
        assert_lost(Err::<(), _>(failed.error().clone()), 1);
        let mut buffer = failed.into_buffer().expect("the buffer comes back");
        buffer.fill(3);
        assert_lost(drive(&rig.origin, other(&rig.owner).closed().map(Ok::<_, ()>)), 0);
        let memory = rig.region.revoke().now_or_never().unwrap().unwrap();
        assert!(
            memory.as_ptr() == rig.address
                && !memory.contains(&3)
                && buffer.iter().all(|&byte| byte == 3)
        );
        assert_eq!(
            [rig.origin, rig.owner].map(|world| world.endpoint().stats().heap_retired()),
            [0; 2]
        );
    });
}

cases! { a_disconnect_gives_all_memory_back:
    a_put_that_is_cut_off_returns_its_buffer(true);
    a_get_that_is_cut_off_returns_its_buffer(false);
}

#[test]
fn messages_and_boxes_that_are_cut_off_retire_nothing() {
    alone(|| {
        let Rig { origin, owner, .. } = Rig::new();
        let gift = drive(&owner, other(&origin).alloc::<u8>(LEN));
        drop(gift.put(0, filled(&origin, 2)));
        let _delivery = gift.deliver(1);
        let send = other(&origin).send(2, filled(&origin, 2));
        let receive = other(&owner).recv_into(2, filled(&owner, 1));
        take_turns([&origin, &owner], 20);
        [&origin, &owner].map(other).iter().for_each(|peer| peer.disconnect());
        assert!(send.now_or_never().unwrap().unwrap_err().into_buffer().is_some());
        assert!(receive.now_or_never().unwrap().unwrap_err().into_buffer().is_some());
        assert_lost(other(&owner).recv::<u8>(1).now_or_never().unwrap(), 0);
        assert_eq!([origin, owner].map(|world| world.endpoint().stats().heap_retired()), [0; 2]);
    });
}

#[test]
fn a_receive_that_moves_up_and_fails_in_the_middle_of_a_read_returns_its_buffer() {
    alone(|| {
        let Rig { origin, owner, .. } = Rig::new();
        let (to, from) = (other(&origin), other(&owner));
        let (cancelled, moving) = (from.recv::<u8>(1), from.recv_into(1, filled(&owner, 1)));
        let _sends = (to.send_slice(1, &vec![7u8; LEN + 1]), to.send(1, filled(&origin, 2)));
        take_turns([&origin, &owner], 20);
        drop(cancelled);
        let failed = drive(&origin, moving.map(Ok::<_, ()>)).unwrap_err();
        assert!(failed.into_buffer().expect("the buffer comes back").iter().all(|&byte| byte == 1));
        assert_eq!(drive(&origin, from.recv::<u8>(1)).len(), LEN + 1);
        assert!(drive(&origin, from.recv::<u8>(1)).iter().all(|&byte| byte == 2));
    });
}

fn small_traffic_overtakes(is_put: bool) {
    alone(|| {
        let rig = Rig::new();
        let mut transfer = rig.start(is_put);
        for len in [8, MIB / 4] {
            for (from, to) in [(&rig.origin, &rig.owner), (&rig.owner, &rig.origin)] {
                let _send = other(from).send_slice(1, &vec![7u8; len]);
                assert_eq!(drive(from, other(to).recv::<u8>(1)).len(), len);
            }
        }
        assert!(
            (&mut transfer).now_or_never().is_none(),
            "the messages have waited for the transfer"
        );
        drive(&rig.owner, transfer);
    });
}

cases! { small_traffic_overtakes:
    messages_overtake_a_put(true);
    messages_overtake_a_get(false);
}
