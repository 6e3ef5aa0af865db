//! What only a provider that pins memory can show.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use futures::executor::block_on;
use rma_async::{Buf, ErrorKind, Frozen, Region, Remote, Result, World};
use rustix::process::Resource;

use crate::many_hosts::join_all;
use crate::programs::{assert_verifies, kv_cache, overlap_on_the_fabric, without_rxm};
use crate::support::kernel::{KILLED, Limit, become_ordinary_user, die};
use crate::support::processes::Processes;
use crate::support::{MIB, PATIENCE, assert_fails, other, pair, procfs};
use crate::traffic::{assert_all_lost, assert_lost_saying, exchange_regions};

/// Far above what a provider copies for itself.
const LEN: usize = MIB / 4;

/// As `cases`, for tests that need a verbs device.
macro_rules! in_the_guest {
    ($check:ident: $($name:ident($($argument:expr),*);)*) => {$(
        #[test]
        #[ignore = "runs in the soft-RoCE guest"]
        fn $name() {
            $check($($argument),*);
        }
    )*};
}

fn on_verbs(processes: Processes) -> Processes {
    processes.env("RMA_TRANSPORT", "fabric").env("RMA_PROVIDER", "verbs").patience(2 * PATIENCE)
}

/// Exposes `buffer` at `owner`, and attaches it at the other rank.
async fn share(
    owner: &World,
    user: &World,
    buffer: Buf<u8>,
) -> Result<(Region<Buf<u8>>, Remote<u8>)> {
    let region = owner.expose(buffer)?;
    let remote = other(user).attach(region.token()).await?;
    Ok((region, remote))
}

fn is_all(bytes: &[u8], value: u8) -> bool {
    *bytes == *vec![value; bytes.len()]
}

#[test]
#[ignore = "runs in the soft-RoCE guest"]
fn overlap_verifies() {
    assert_verifies(&overlap_on_the_fabric("verbs"), 2, "fabric:verbs");
}

#[test]
#[ignore = "runs in the soft-RoCE guest"]
fn kv_cache_verifies() {
    assert_eq!(
        without_rxm(kv_cache("fabric", "verbs")["transport"].as_str().unwrap()),
        "fabric:verbs"
    );
}

#[test]
#[ignore = "runs in the soft-RoCE guest"]
fn verbs_is_chosen_by_default() {
    let outcome = Processes::ranks(2).env("RMA_TRANSPORT", "fabric").join(async |world| {
        assert_eq!(world.endpoint().transport_name(), "fabric:verbs;ofi_rxm");
        world.close().await
    });
    outcome.succeeds();
}

#[test]
#[ignore = "runs in the soft-RoCE guest"]
fn auto_uses_rdma_where_both_ends_have_it_and_otherwise_tcp() {
    let outcome = Processes::one().patience(2 * PATIENCE).run(|| {
        let on = |host: &str| World::builder().host_id(host);
        let builders = || vec![on("a"), on("b"), on("c").libfabric("/no/such/file")];
        let worlds: Vec<_> = join_all(builders()).into_iter().map(Result::unwrap).collect();
        let listener = on("d").endpoint().unwrap().listen("0.0.0.0:0").unwrap();
        for ((rank, builder), expected) in
            builders().into_iter().enumerate().skip(1).zip(["fabric:verbs", "tcp"])
        {
            let server = block_on(builder.endpoint().unwrap().connect(listener.address())).unwrap();
            for peer in [worlds[0].peer(rank).unwrap(), server] {
                block_on(peer.alloc::<u8>(1)).unwrap();
                assert_eq!(without_rxm(&peer.transport_name().unwrap()), expected);
            }
        }
    });
    outcome.succeeds();
}

/// The registration cache patches it, and a thread that is inside at that moment crashes.
#[test]
#[ignore = "runs in the soft-RoCE guest"]
fn munmap_is_patched_once_however_many_worlds_come_and_go() {
    let code = || {
        let (mut code, start) = ([0; 16], libc::munmap as *const () as u64);
        File::open("/proc/self/mem").unwrap().read_exact_at(&mut code, start).unwrap();
        code
    };
    let outcome = on_verbs(Processes::one()).run(|| {
        let (original, world) = (code(), World::local(1).unwrap().remove(0));
        let patched = code();
        assert_ne!(patched, original);
        block_on(world.close()).unwrap();
        assert_eq!(code(), patched);
    });
    outcome.succeeds();
}

/// Uses four parts of `buffer`, which is all `value`, in the four ways that register memory, and
/// names those in which the wrong pages were used.
async fn stale_uses(
    [ours, theirs]: &[World; 2],
    mut buffer: Buf<u8>,
    value: u8,
) -> Result<Vec<&'static str>> {
    let mut part = || buffer.split_off(buffer.len() - LEN);
    let (read, written, source, destination) = (part()?, part()?, part()?, part()?);

    let (region, remote) = share(ours, theirs, read).await?;
    let fetched = remote.get_vec(0, LEN).await?;
    region.revoke().await?;

    let (region, remote) = share(ours, theirs, written).await?;
    remote.put_slice(0, &vec![!value; LEN]).await?;
    let written = region.revoke().await?;

    let (region, remote) = share(theirs, ours, theirs.buf(LEN)?).await?;
    remote.put(0, source).await?;
    let received = region.revoke().await?;

    let (region, remote) = share(theirs, ours, theirs.buf_from(&vec![!value; LEN])?).await?;
    let destination = remote.get(0, destination).await?;
    region.revoke().await?;

    let uses = [
        ("a region that is read", is_all(&fetched, value)),
        ("a region that is written", is_all(&written, !value)),
        ("the source of a put", is_all(&received, value)),
        ("the destination of a get", is_all(&destination, !value)),
    ];
    Ok(uses.into_iter().filter(|(_, is_fresh)| !is_fresh).map(|(name, _)| name).collect())
}

async fn new_pages_at_an_old_address_are_the_ones_used() -> Result<()> {
    /// More than the heap keeps once it is freed.
    const HUGE: usize = 136 * MIB;
    let worlds = pair(World::builder());
    // Gives small allocations a segment of their own, so that none takes the address.
    let _small = worlds[0].buf::<u8>(1)?;
    let mut address = None;
    for value in 1..=3 {
        let mut buffer = worlds[0].buf::<u8>(HUGE)?;
        assert_eq!(*address.get_or_insert(buffer.as_ptr()), buffer.as_ptr());
        buffer.fill(value);
        let resident = procfs::memory("RssShmem");
        let stale = stale_uses(&worlds, buffer, value).await?;
        assert!(stale.is_empty(), "round {value} used the old pages for {stale:?}");
        assert!(procfs::memory("RssShmem") + HUGE / 2 < resident, "the heap kept the pages");
    }
    Ok(())
}

async fn a_revoked_region_is_neither_read_nor_written() -> Result<()> {
    let [owner, user] = pair(World::builder());
    let mut buffer = owner.buf(LEN)?;
    // The second round shows that the refusals have not broken the connection.
    for value in 1..=2 {
        let (region, remote) = share(&owner, &user, buffer).await?;
        remote.put_slice(0, &vec![value; LEN]).await?;
        buffer = region.revoke().await?;
        assert_fails(remote.get_vec(0, LEN).await, ErrorKind::Revoked, "rank 0");
        assert_fails(remote.put_slice(0, &vec![9; LEN]).await, ErrorKind::Revoked, "rank 0");
        user.flush().await?;
        assert!(is_all(&buffer, value));
    }
    Ok(())
}

/// The cache asks for write access to all that it registers, so it refuses such memory.
async fn read_only_memory_is_exposed_and_put_from() -> Result<()> {
    static CONSTANT: [u8; LEN] = [7; LEN];
    let ([owner, user], frozen) = (pair(World::builder()), Frozen::from_owner(&CONSTANT[..]));
    let region = owner.expose(frozen.clone())?;
    assert!(is_all(&other(&user).attach(region.token()).await?.get_vec(0, LEN).await?, 7));
    let (region, remote) = share(&owner, &user, owner.buf(LEN)?).await?;
    remote.put(0, frozen).await?;
    assert!(is_all(&region.revoke().await?, 7));
    Ok(())
}

fn with_cache(is_cached: bool, body: impl Future<Output = Result<()>>) {
    let process = on_verbs(Processes::one());
    let process = if is_cached { process } else { process.env("FI_MR_CACHE_MAX_COUNT", 0) };
    process.run(|| block_on(body).unwrap()).succeeds();
}

in_the_guest! { with_cache:
    reused_memory_is_fresh_with_the_cache(true, new_pages_at_an_old_address_are_the_ones_used());
    reused_memory_is_fresh_without_the_cache(false, new_pages_at_an_old_address_are_the_ones_used());
    read_only_memory_works_with_the_cache(true, read_only_memory_is_exposed_and_put_from());
    revoking_refuses_access_with_the_cache(true, a_revoked_region_is_neither_read_nor_written());
    revoking_refuses_access_without_the_cache(false, a_revoked_region_is_neither_read_nor_written());
}

/// Whichever step first needs more than `limit` must say so.
fn a_low_limit_is_named(limit: usize, kind: ErrorKind) {
    let outcome = on_verbs(Processes::one()).run(|| {
        let _limit = Limit::set(Resource::Memlock, limit);
        become_ordinary_user();
        let result = block_on(async {
            let worlds = World::local(2)?;
            let (_region, remote) =
                share(&worlds[0], &worlds[1], worlds[0].buf(2 * limit)?).await?;
            remote.get(0, worlds[1].buf(2 * limit)?).await?;
            Ok(())
        });
        assert_fails(result, kind, "ulimit -l");
    });
    outcome.succeeds();
}

in_the_guest! { a_low_limit_is_named:
    the_memlock_limit_of_old_kernels_is_named(64 << 10, ErrorKind::Limit);
    the_memlock_limit_of_new_kernels_is_named(8 * MIB, ErrorKind::PeerLost);
}

async fn what_cannot_be_pinned_fails_alone() -> Result<()> {
    const LARGE: usize = 32 * MIB;
    // First, since the kernel refuses a verbs device to a process that has changed its user.
    become_ordinary_user();
    let [owner, user] = pair(World::builder());
    let (_region, remote) = share(&owner, &user, owner.buf(LARGE)?).await?;
    remote.put_slice(0, &vec![1; LEN]).await?;
    let _limit = Limit::set(Resource::Memlock, procfs::memory("VmPin") + 2 * MIB);

    let exposed = share(&owner, &user, owner.buf(LARGE)?).await.map(drop);
    assert_fails(exposed, ErrorKind::Limit, "ulimit -l");
    let put = remote.put(0, user.buf(LARGE)?).await.map(drop).map_err(Into::into);
    assert_fails(put, ErrorKind::Limit, "ulimit -l");
    let get = remote.get(0, user.buf(LARGE)?).await.map(drop).map_err(Into::into);
    assert_fails(get, ErrorKind::Limit, "ulimit -l");
    remote.put_slice(0, &vec![2; LEN]).await?;
    assert!(is_all(&remote.get_vec(0, LEN).await?, 2));
    Ok(())
}

/// With no room left to pin, any registration would fail.
async fn nothing_is_registered_after_the_first_use() -> Result<()> {
    become_ordinary_user();
    let worlds = World::local(9)?;
    let owners = worlds[1..].iter().map(|world| world.peer(0)).collect::<Result<Vec<_>>>()?;
    for owner in &owners {
        owner.alloc::<u8>(1).await?.put_value(0, 1).await?;
    }
    let region = worlds[0].expose(worlds[0].buf::<u8>(LEN)?)?;
    let remote = owners[0].attach(region.token()).await?;
    let mut buffer = remote.put(0, worlds[1].buf_from(&[7; 16 << 10])?).await?;
    let _limit = Limit::set(Resource::Memlock, procfs::memory("VmPin"));
    for _ in 0..10_000 {
        buffer = remote.put(0, buffer).await?;
    }
    for owner in &owners {
        assert_eq!(owner.attach(region.token()).await?.get_value(0).await?, 7);
    }
    let other_region = worlds[0].expose(worlds[0].buf::<u8>(LEN)?)?;
    assert_fails(owners[0].attach(other_region.token()).await, ErrorKind::Limit, "ulimit -l");
    Ok(())
}

in_the_guest! { with_cache:
    puts_and_eight_peers_cost_no_further_registration_without_the_cache(false, nothing_is_registered_after_the_first_use());
    memory_beyond_the_memlock_limit_fails_and_the_rest_works(true, what_cannot_be_pinned_fails_alone());
}

fn a_death_fails_every_waiter(is_busy: bool) {
    let outcome = on_verbs(Processes::ranks(2)).keep_going().join(async |world| {
        let (peer, (_region, remote)) = (other(&world), exchange_regions(&world).await?);
        if world.rank() == 1 {
            peer.recv_value::<u8>(2).await?;
            tokio::time::sleep(Duration::from_millis(300)).await;
            die();
        }
        peer.send_value(2, 0u8).await?;
        assert_all_lost(&world, &remote, is_busy, "").await?;
        assert_lost_saying(world.close().await, &peer, "");
        Ok(())
    });
    outcome.ends(KILLED, 1);
}

in_the_guest! { a_death_fails_every_waiter:
    a_death_while_idle_fails_every_waiter(false);
    a_death_amid_transfers_fails_every_waiter(true);
}
