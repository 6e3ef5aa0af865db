//! Filters on system calls. Any user may install them, and none can be removed.
#![allow(unsafe_code)]

use std::sync::atomic::{AtomicI64, Ordering::SeqCst};

use libc::{c_int, c_long, c_ulong, c_void, sock_filter};

use super::settles_at;

/// Answers the calls in `listed` with `action`, and all others with `otherwise`.
fn install(listed: &[c_long], action: u32, otherwise: u32, flags: c_ulong) {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = vec![step(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0)];
    for &call in listed {
        steps.push(step(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, call as u32, 1));
        steps.push(step(libc::BPF_RET, action, 0));
    }
    steps.push(step(libc::BPF_RET, otherwise, 0));
    // Freeing it could be a system call.
    let steps = steps.leak();
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel only reads `program` and the steps that it points to.
    let result =
        unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) };
    assert_eq!(result, 0, "this test needs seccomp: {}", std::io::Error::last_os_error());
}

/// Makes `calls` fail with `EPERM` in every thread of this process.
pub fn deny(calls: &[c_long]) {
    let refusal = libc::SECCOMP_RET_ERRNO | libc::EPERM as u32;
    install(calls, refusal, libc::SECCOMP_RET_ALLOW, libc::SECCOMP_FILTER_FLAG_TSYNC);
}

const RUNNING: i64 = -1;
const NO_CALL: i64 = -2;
static VERDICT: AtomicI64 = AtomicI64::new(RUNNING);

/// Ends this thread with no clean-up, since that would make system calls.
fn end_thread(verdict: i64) -> ! {
    VERDICT.store(verdict, SeqCst);
    // SAFETY: the thread is never joined and borrows nothing, and its stack is never freed.
    unsafe { libc::syscall(libc::SYS_exit, 0) };
    unreachable!("the thread has ended")
}

extern "C" fn on_trap(_: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    /// `si_syscall` follows three integers, their padding and an address.
    const NUMBER_AT: usize = 24;
    // SAFETY: the kernel passes a whole `siginfo_t`, filled in for SIGSYS.
    end_thread(unsafe { info.byte_add(NUMBER_AT).cast::<c_int>().read() }.into())
}

/// On a new thread, runs `step` for `rounds` to warm up and then for as many again. Gives the
/// number of the first system call that the second run makes. A process can do this once.
pub fn first_system_call(rounds: usize, mut step: impl FnMut() + Send + 'static) -> Option<i64> {
    // SAFETY: all zeroes is a valid `sigaction`, and the handler is async-signal-safe.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = on_trap as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO;
        assert_eq!(libc::sigaction(libc::SIGSYS, &action, std::ptr::null_mut()), 0);
    }
    // Keeping the handle keeps the stack.
    std::mem::forget(std::thread::spawn(move || {
        (0..rounds).for_each(|_| step());
        install(&[libc::SYS_exit], libc::SECCOMP_RET_ALLOW, libc::SECCOMP_RET_TRAP, 0);
        (0..rounds).for_each(|_| step());
        end_thread(NO_CALL)
    }));
    settles_at(false, || VERDICT.load(SeqCst) == RUNNING);
    Some(VERDICT.load(SeqCst)).filter(|&verdict| verdict != NO_CALL)
}
