//! Tells a silent host or a broken path from a peer that is only stopped.
//!
//! While nothing waits to be delivered, the kernel's keep-alive probes do that, and the peer's kernel
//! answers them. Otherwise the kernel sends none, and its own `TCP_USER_TIMEOUT` would also end the connection
//! of a stopped peer whose window is full. So a link with undelivered bytes is checked on a timer.

use std::os::fd::BorrowedFd;
use std::time::Duration;

use rustix::net::sockopt;

use crate::sys::{self, TcpInfo};

/// The timeout is this many intervals between checks.
pub(crate) const CHECKS: u32 = 8;
/// This many checks in a row find no life. That spans more than the wait for a keep-alive probe.
const MOST_STILL: u32 = CHECKS - 2;

/// `timeout` is the shorter one of the two sides, because each side also counts the other's probes as life.
pub(crate) fn keep_alive(fd: BorrowedFd<'_>, timeout: Duration) -> rustix::io::Result<()> {
    // The kernel counts in whole seconds, up to 32,767, and its timers run late.
    let total = (timeout * 7 / 8).as_secs().clamp(2, 60_000);
    let (idle, interval) = (total / 2, (total / 8).max(1));
    sockopt::set_socket_keepalive(fd, true)?;
    sockopt::set_tcp_keepidle(fd, Duration::from_secs(idle))?;
    sockopt::set_tcp_keepintvl(fd, Duration::from_secs(interval))?;
    sockopt::set_tcp_keepcnt(fd, ((total - idle) / interval) as u32)?;
    // A proxy does not pass the peer's probes on, so while its window is full, only our own get an answer.
    _ = sys::set_tcp_option(fd, sys::TCP_RTO_MAX_MS, 1000 * idle.min(120) as u32);
    sockopt::set_tcp_user_timeout(fd, 0)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// All is delivered, so the checks can stop.
    Idle,
    Alive,
    /// Nothing comes from the peer's host.
    Silent,
    /// The peer's host answers and has room, but our bytes do not reach it.
    BlackHole,
}

/// What the checks of one link have seen.
#[derive(Default)]
pub(crate) struct Watch {
    bytes_acked: u64,
    segs_in: u32,
    /// How many checks in a row have found no new acknowledgement, and no new segment.
    unacknowledged: u32,
    unheard: u32,
    checks: u32,
}

impl Watch {
    /// Whether the checks have gone on for nearly the timeout.
    pub(crate) fn is_overdue(&self) -> bool {
        self.checks > MOST_STILL
    }

    pub(crate) fn check(&mut self, info: &TcpInfo) -> Verdict {
        self.checks = self.checks.saturating_add(1);
        let is_window_full = info.unacked == 0 || info.snd_wnd == 0;
        let has_moved =
            std::mem::replace(&mut self.bytes_acked, info.bytes_acked) != info.bytes_acked;
        let is_heard = std::mem::replace(&mut self.segs_in, info.segs_in) != info.segs_in;
        self.unacknowledged = if has_moved || is_window_full { 0 } else { self.unacknowledged + 1 };
        self.unheard = if is_heard { 0 } else { self.unheard + 1 };
        if info.is_delivered() {
            Verdict::Idle
        } else if self.unheard >= MOST_STILL {
            Verdict::Silent
        } else if self.unacknowledged >= MOST_STILL {
            Verdict::BlackHole
        } else {
            Verdict::Alive
        }
    }
}

#[cfg(test)]
mod tests {
    use zerocopy::FromZeros;

    use super::*;

    /// The first verdict other than `Alive` within 100 checks, and the number of its check.
    fn judge(change: fn(&mut TcpInfo, u32)) -> Option<(u32, Verdict)> {
        let (mut watch, mut info) = (Watch::default(), TcpInfo::new_zeroed());
        (info.unacked, info.notsent_bytes, info.snd_wnd, info.bytes_acked, info.segs_in) =
            (1, 1, 1, 1, 1);
        (1..=100).find_map(|check| {
            change(&mut info, check);
            Some((check, watch.check(&info))).filter(|&(_, verdict)| verdict != Verdict::Alive)
        })
    }

    #[test]
    fn a_slow_path_and_a_stopped_peer_are_alive() {
        assert_eq!(
            judge(|info, check| (info.bytes_acked, info.segs_in) = ((check / 5).into(), check / 5)),
            None
        );
        assert_eq!(judge(|info, check| (info.unacked, info.segs_in) = (0, check / 5)), None);
        assert_eq!(judge(|info, check| (info.snd_wnd, info.segs_in) = (0, check / 5)), None);
    }

    #[test]
    fn a_silent_host_and_a_black_hole_are_found_within_the_timeout() {
        assert_eq!(judge(|_, _| ()), Some((CHECKS - 1, Verdict::Silent)));
        assert_eq!(judge(|info, _| info.unacked = 0), Some((CHECKS - 1, Verdict::Silent)));
        assert_eq!(
            judge(|info, check| info.segs_in = check),
            Some((CHECKS - 1, Verdict::BlackHole))
        );
    }

    #[test]
    fn the_checks_stop_once_all_is_delivered() {
        assert_eq!(
            judge(|info, _| (info.unacked, info.notsent_bytes) = (0, 0)),
            Some((1, Verdict::Idle))
        );
    }
}
