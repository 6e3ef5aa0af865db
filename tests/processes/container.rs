//! The library needs no files, no access to other processes, no locked memory and no privileges.

use rustix::process::Resource;

use crate::support::kernel::{Limit, become_ordinary_user};
use crate::support::processes::{Processes, as_rank};
use crate::support::{MIB, attach_sent, other, seccomp};

const DENIED: &[libc::c_long] = &[
    libc::SYS_ptrace,
    libc::SYS_process_vm_readv,
    libc::SYS_process_vm_writev,
    libc::SYS_pidfd_getfd,
    libc::SYS_shmget,
    libc::SYS_mknodat,
    libc::SYS_openat,
    libc::SYS_openat2,
    #[cfg(target_arch = "x86_64")]
    libc::SYS_open,
];

#[test]
fn a_256_mib_region_works_for_an_ordinary_user_without_dev_shm_ptrace_or_locked_memory() {
    const LEN: usize = 256 * MIB;
    let outcome = Processes::ranks(2).run(|| {
        // Loading libfabric, where that is in use, takes files.
        drop(rma_async::World::local(1).unwrap());
        become_ordinary_user();
        let _limit = Limit::set(Resource::Memlock, 0);
        seccomp::deny(DENIED);
        assert_eq!(std::fs::read_dir("/dev/shm").unwrap_err().raw_os_error(), Some(libc::EPERM));
        as_rank(async |world| {
            let (peer, tile) = (other(&world), vec![7u8; 4 * MIB]);
            if world.rank() == 0 {
                let region = world.expose(world.buf::<u8>(LEN)?)?;
                peer.send_value(1, region.token()).await?;
                assert!(*peer.recv::<u8>(2).await? == *tile);
                assert!(region.revoke().await?.chunks(tile.len()).all(|chunk| chunk == tile));
            } else {
                let (remote, mut tile) = (attach_sent(&peer, 1).await?, world.buf_from(&tile)?);
                for offset in (0..LEN).step_by(tile.len()) {
                    tile = remote.put(offset, tile).await?;
                }
                peer.send(2, tile).await?;
            }
            world.close().await
        });
    });
    outcome.succeeds();
}
