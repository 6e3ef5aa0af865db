//! When libfabric is loaded, what it is asked for, and what it may not do to the process.

use futures::executor::block_on;
use rma_async::{Builder, ErrorKind, World};

use crate::support::kernel::{catch, handler_of, leave_room_for_files};
use crate::support::processes::{Processes, alone};
use crate::support::{MIB, assert_fails, cases, other, pair, procfs, seccomp};

#[test]
fn a_job_on_one_host_neither_loads_libfabric_nor_listens() {
    let ranks =
        Processes::ranks(2).env("RMA_TRANSPORT", "auto").env("RMA_LIBFABRIC", "/no/such/file");
    let outcome = ranks.join(async |world| {
        world.barrier().await?;
        assert_eq!(world.endpoint().transport_name(), "shm");
        assert!(!std::fs::read_to_string("/proc/self/maps").unwrap().contains("libfabric"));
        assert_eq!(procfs::tcp_sockets(), []);
        world.close().await
    });
    outcome.succeeds();
}

#[test]
fn a_job_forced_onto_the_fabric_listens_on_loopback_alone_and_connects_only_to_peers_in_use() {
    alone(|| {
        let worlds = World::local(8).unwrap();
        let connections =
            || procfs::tcp_sockets().iter().filter(|socket| !socket.is_listening).count();
        assert_eq!(connections(), 0);
        let [own, used, unused] = [0, 5, 6].map(|rank| worlds[0].peer(rank).unwrap());
        block_on(used.alloc::<u8>(1)).unwrap();
        // Both ends of the control connection, and of the provider's.
        assert_eq!(connections(), 4);
        assert!(procfs::tcp_sockets().iter().all(|socket| socket.is_loopback));
        assert!(used.transport_name().unwrap().starts_with("fabric:tcp"));
        assert_eq!(
            (own.transport_name().as_deref(), unused.transport_name()),
            (Some("self"), None)
        );
    });
}

#[test]
fn loading_leaves_the_signal_handlers_as_they_were() {
    alone(|| {
        let signals =
            [libc::SIGINT, libc::SIGTERM, libc::SIGSEGV, libc::SIGBUS, libc::SIGILL, libc::SIGABRT];
        catch(libc::SIGINT);
        let before = signals.map(handler_of);
        let _worlds = pair(World::builder());
        assert_eq!(signals.map(handler_of), before);
    });
}

#[test]
fn a_library_that_is_not_installed_is_answered_with_what_to_install() {
    let outcome = Processes::one().env("RMA_LIBFABRIC", "").run(|| {
        seccomp::deny(&[libc::SYS_openat]);
        assert_fails(World::local(1), ErrorKind::Bootstrap, "`apt install libfabric1`");
    });
    outcome.succeeds();
}

fn is_refused(set: fn(Builder) -> Builder, kind: ErrorKind, words: &[&str]) {
    alone(|| {
        words.iter().for_each(|words| assert_fails(set(World::builder()).local(1), kind, words))
    });
}

cases! { is_refused:
    a_missing_library_is_named(|b| b.libfabric("/no/such/file"), ErrorKind::Bootstrap, &["/no/such/file", "RMA_LIBFABRIC"]);
    another_library_is_refused(|b| b.libfabric("libm.so.6"), ErrorKind::Bootstrap, &["libm.so.6", "fi_version"]);
    an_unknown_provider_is_answered_with_the_known_ones(|b| b.provider("pigeon"), ErrorKind::InvalidInput, &["pigeon is absent", "tcp;ofi_rxm"]);
    a_provider_with_a_nul_is_shown(|b| b.provider("t\0cp"), ErrorKind::InvalidInput, &[r"t\0cp"]);
    an_absent_provider_is_named(|b| b.provider("CXI"), ErrorKind::InvalidInput, &["cxi is absent"]);
    an_unknown_interface_is_answered_with_the_known_ones(|b| b.interface("eth99"), ErrorKind::InvalidInput, &["RMA_INTERFACE=eth99", "lo"]);
}

#[test]
fn the_best_provider_is_chosen_and_the_interface_can_be_an_address() {
    let outcome = Processes::one().env("RMA_PROVIDER", "").run(|| {
        let transport =
            |builder: Builder| builder.local(1).unwrap()[0].endpoint().transport_name().to_owned();
        assert_eq!(
            transport(World::builder().libfabric(rma_fabric_stand_in::path())),
            "fabric:cxi"
        );
        assert_eq!(
            transport(World::builder().provider(" TCP;ofi_rxm ").interface("127.0.0.1")),
            "fabric:tcp;ofi_rxm"
        );
    });
    outcome.succeeds();
}

#[test]
fn running_out_of_files_at_any_step_of_opening_is_an_error() {
    alone(|| {
        drop(pair(World::builder()));
        let opens = |room| {
            let _limit = leave_room_for_files(room);
            World::builder()
                .local(1)
                .inspect_err(|error| {
                    assert!(error.to_string().contains("ulimit -n"), "{room}: {error}")
                })
                .is_ok()
        };
        assert!((0..64).find(|&room| opens(room)).is_some_and(|room| room > 5));
    });
}

#[test]
fn a_short_receive_queue_keeps_an_rxm_endpoint_small() {
    let ranks =
        Processes::ranks(2).env("RMA_PROVIDER", "tcp;ofi_rxm").env("FI_OFI_RXM_MSG_RX_SIZE", 128);
    let outcome = ranks.join(async |world| {
        other(&world).alloc::<u8>(MIB).await?.put(0, world.buf(MIB)?).await?;
        let resident = procfs::memory("RssAnon");
        assert!(resident < 64 * MIB, "{resident} bytes are resident");
        world.close().await
    });
    outcome.succeeds();
}
