//! Each broken rule aborts the process, and is named.
#![allow(unsafe_code)]

mod client;

use std::os::unix::process::ExitStatusExt;
use std::process::Command;
use std::ptr::null_mut;

use client::*;
use rma_fabric_sys::*;

/// Runs the current test again in a child, where it commits `misuse` on a pair of nodes.
fn aborts<T>(provider: &str, rule: &str, misuse: impl FnOnce(&Node, &Node) -> T) {
    if let Ok(chosen) = std::env::var("STAND_IN_RULE") {
        if chosen == rule {
            let _watchdog = watchdog();
            // SAFETY: it takes no pointers. The abort then leaves no core file.
            unsafe { libc::prctl(libc::PR_SET_DUMPABLE, 0) };
            let (origin, target) = Node::pair(provider);
            misuse(&origin, &target);
        }
        return;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--exact", std::thread::current().name().unwrap()]).env("STAND_IN_RULE", rule);
    let output = child.output().unwrap();
    let said = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.signal() == Some(libc::SIGABRT) && said.contains(rule), "{rule}: {said}");
}

#[test]
fn misused_regions_abort() {
    aborts("efa", "missing local descriptor", |node, _| {
        node.send(Region { descriptor: null_mut(), ..node.region(1) })
    });
    aborts("efa", "of other memory", |node, _| {
        node.send(Region { descriptor: node.region(2).descriptor, ..node.region(1) })
    });
    aborts("efa", "without access", |node, _| node.send(node.register(0, 9, FI_RECV, 0).unwrap()));
    aborts("cxi", "closed or unknown", |node, _| {
        let region = node.region(1);
        close(region.mr);
        node.send(region)
    });
    aborts("tiny", "while an operation uses it", |node, _| {
        let region = node.region(1);
        node.send(region);
        close(region.mr)
    });
    aborts("tiny", "while a posted receive uses it", |node, _| {
        let region = node.region(1);
        node.receive(region, context());
        close(region.mr)
    });
    aborts("cxi", "zero-length", |node, _| node.register(0, 0, ANY_ACCESS, 0));
    aborts("tiny", "mr_key_size", |node, _| node.register(0, 1, ANY_ACCESS, 1 << 16));
}

#[test]
fn misused_contexts_abort() {
    aborts("cxi", "null context", |node, _| node.receive(node.region(1), null_mut()));
    aborts("cxi", "context reused", |node, _| {
        let context = context();
        [1, 2].map(|byte| node.receive(node.region(byte), context))
    });
    aborts("efa", "context changed", |origin, target| {
        let (context, message) = (context(), origin.region(1));
        target.receive(target.region(1), context);
        // SAFETY: it has 64 bytes.
        unsafe { *context.cast::<u8>().add(63) ^= 1 };
        origin.finish(target, || origin.send(message));
        target.finish(origin, || 0)
    });
}

#[test]
fn exceeded_limits_abort() {
    aborts("tiny", "inject_size", |node, _| node.inject(&[0; 17], 0));
    aborts("tiny", "max_msg_size", |node, _| {
        node.send(node.register(0, 16385, FI_SEND, 0).unwrap())
    });
    aborts("tiny", "unknown fi_addr", |node, _| node.inject(&[], 1));
    aborts("tiny", "overrun", |origin, target| {
        let (local, remote) = (origin.region(1), target.region(1).remote);
        for _ in 0..40 {
            origin.rma(FI_READ, local, remote);
            target.read(1);
        }
    });
}

#[test]
fn sharing_a_domain_or_forging_an_info_aborts() {
    aborts("tiny", "two threads", |node, _| {
        let spin = || while node.read(1) == AGAIN {};
        std::thread::scope(|scope| drop([scope.spawn(spin), scope.spawn(spin)]))
    });
    // SAFETY: the stand-in looks at no `fi_info` that it does not know.
    aborts("tiny", "fi_dupinfo", |_, _| unsafe { (library().dupinfo)(&fi_info::default()) });
}
