//! What an endpoint says that it holds.

use futures::executor::block_on;
use rma_async::World;

use crate::support::processes::alone;
use crate::support::{MIB, other, pair, procfs, settles_at};

#[test]
fn on_one_host_the_resources_have_every_fd_and_follow_the_heap() {
    alone(|| {
        let files = || procfs::open_files("self").len();
        let before = files();
        let worlds = pair(World::builder());
        let resources = || worlds.each_ref().map(|world| world.endpoint().resources());
        let fresh = resources()[1];
        assert_eq!((fresh.lanes(), fresh.endpoints(), fresh.queues()), (1, 0, 0));

        let _theirs = block_on(other(&worlds[0]).alloc::<u8>(8 * MIB)).unwrap();
        settles_at(before, || files() - resources().iter().map(|all| all.fds()).sum::<usize>());
        let used = resources()[1];
        assert_eq!(used.queues(), 1);
        assert!((8 * MIB..9 * MIB).contains(&(used.bytes() - fresh.bytes())), "{used:?}");
    });
}
