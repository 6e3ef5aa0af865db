//! A rank's connection to its launcher.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Mutex, PoisonError};

use rma_fork::CloseOnFork;
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::error::During;
use crate::socket::{self, Received, Wait};
use crate::ticket::Ticket;
use crate::wire::{Gone, MAX_KEY, MAX_PACKET, MAX_VALUE, Reply, Request};
use crate::{LaunchError, sys};

/// How a rank leaves its job.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Leave {
    /// In agreement with the other ranks, which are not told.
    Closed,
    /// On its own; the other ranks get [`Notice::Gone`] at once.
    Early {
        /// Whether it has finished what it took part in, unlike one that fails. The other ranks are told.
        is_orderly: bool,
    },
}

/// News from the launcher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Notice {
    /// A rank left early, died, or dropped its [`Member`] without leaving. Comes once per rank.
    Gone {
        /// The rank that is gone.
        rank: u32,
        /// What it gave in [`Leave::Early`], otherwise false.
        is_orderly: bool,
    },
    /// The last notice. The descriptor stays readable from now on, so stop watching it.
    LauncherLost,
}

/// A rank's connection to its launcher. Its descriptor is readable while a notice is waiting.
///
/// Blocking calls from several threads take turns; they never hold up the other methods.
#[derive(Debug)]
pub struct Member {
    rank: u32,
    size: u32,
    lifeline: CloseOnFork,
    calls: Mutex<CloseOnFork>,
    left: AtomicBool,
    lost: AtomicBool,
}

impl Member {
    /// Whether the environment names a launcher.
    pub fn is_launched() -> bool {
        Ticket::text().is_some()
    }

    /// Keeps this process's children from joining, in a process that finds its peers another way.
    pub fn reserve() {
        if let Some(Ok(ticket)) = Ticket::text().map(|text| Ticket::parse(&text)) {
            // It fails only if there is no socket to inherit.
            let _ = sys::hide_door(&ticket);
        }
    }

    /// Joins the job, which a process can do once. `None` if the environment names no launcher.
    pub fn from_env() -> Result<Option<Member>, LaunchError> {
        let Some(text) = Ticket::text() else { return Ok(None) };
        let ticket = Ticket::parse(&text)?;
        let Ticket { rank, size, .. } = ticket;
        let door = sys::claim_door(&ticket)?;
        let refused = || LaunchError::Refused { rank };
        socket::send(&door, &Request::Join.encode(), Wait::Yes).map_err(|_| refused())?;
        let [calls, lifeline] =
            socket::receive_fds(&door).during("join the job")?.ok_or_else(refused)?;
        Ok(Some(Member {
            rank,
            size,
            lifeline: renumber_above_peers(lifeline, size).into(),
            calls: Mutex::new(calls.into()),
            left: AtomicBool::new(false),
            lost: AtomicBool::new(false),
        }))
    }

    /// This process's rank, below [`size`](Self::size).
    pub fn rank(&self) -> u32 {
        self.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> u32 {
        self.size
    }

    /// Stores up to 64 KiB under a key of up to 1 KiB that all ranks share, replacing any value.
    pub fn put(&self, key: &str, value: &[u8]) -> Result<(), LaunchError> {
        let key = at_most(MAX_KEY, "key", key.as_bytes())?;
        let value = at_most(MAX_VALUE, "value", value)?;
        match self.call(&Request::Put { key, value })? {
            Reply::Done => Ok(()),
            _ => Err(LaunchError::Malformed),
        }
    }

    /// Fetches a value. It does not wait for the key to be put.
    pub fn get(&self, key: &str) -> Result<Vec<u8>, LaunchError> {
        match self.call(&Request::Get { key: at_most(MAX_KEY, "key", key.as_bytes())? })? {
            Reply::Value(value) => Ok(value),
            Reply::Missing => Err(LaunchError::MissingKey { key: key.to_owned() }),
            _ => Err(LaunchError::Malformed),
        }
    }

    /// Waits for every rank to enter, or for one to exit or leave early without entering.
    pub fn barrier(&self) -> Result<(), LaunchError> {
        match self.call(&Request::Barrier)? {
            Reply::Done => Ok(()),
            Reply::Broken { rank } if rank < self.size => Err(LaunchError::RankGone { rank }),
            _ => Err(LaunchError::Malformed),
        }
    }

    /// Takes the next notice. Never blocks.
    pub fn poll_notice(&self) -> Option<Notice> {
        if self.lost.load(Relaxed) {
            return None;
        }
        let gone = match socket::receive(&self.lifeline, &mut [0; 16], Wait::No) {
            Received::Nothing => return None,
            Received::Packet(packet) => Gone::decode(packet),
            Received::Closed => None,
        };
        match gone {
            Some(Gone { rank, is_orderly }) if rank < self.size => {
                Some(Notice::Gone { rank, is_orderly })
            }
            _ => (!self.lost.swap(true, Relaxed)).then_some(Notice::LauncherLost),
        }
    }

    /// Tells the launcher that this rank is leaving. Only the first call counts. Never blocks.
    pub fn leave(&self, how: Leave) {
        if !self.left.swap(true, Relaxed) {
            // Nothing else is sent on this socket, so it fails only if nobody is left to tell.
            let _ = socket::send(&self.lifeline, &how.encode(), Wait::No);
        }
    }

    fn call(&self, request: &Request<'_>) -> Result<Reply, LaunchError> {
        let calls = self.calls.lock().unwrap_or_else(PoisonError::into_inner);
        socket::send(&*calls, &request.encode(), Wait::Yes).map_err(|errno| match errno {
            Errno::PIPE | Errno::CONNRESET => LaunchError::LauncherLost,
            errno => LaunchError::system("call the launcher", errno.into()),
        })?;
        match socket::receive(&*calls, &mut vec![0; MAX_PACKET], Wait::Yes) {
            Received::Packet(packet) => Reply::decode(packet).ok_or(LaunchError::Malformed),
            Received::Nothing | Received::Closed => Err(LaunchError::LauncherLost),
        }
    }
}

impl AsFd for Member {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.lifeline.as_fd()
    }
}

fn at_most<'a>(limit: usize, what: &'static str, bytes: &'a [u8]) -> Result<&'a [u8], LaunchError> {
    if bytes.len() > limit {
        return Err(LaunchError::TooLong { what, len: bytes.len(), limit });
    }
    Ok(bytes)
}

/// Linux releases the files of a dying process from the highest number down. With the lifeline
/// above the sockets that the rank is about to open to its peers, the launcher learns of a death
/// before any peer can fail because of it. Only the choice of the rank to blame relies on this.
fn renumber_above_peers(lifeline: OwnedFd, size: u32) -> OwnedFd {
    let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
    let wanted = lifeline.as_raw_fd() as u64 + 64 + 8 * u64::from(size);
    let number = i32::try_from(wanted.min(limit.saturating_sub(1))).unwrap_or(i32::MAX);
    rustix::io::fcntl_dupfd_cloexec(&lifeline, number).unwrap_or(lifeline)
}
