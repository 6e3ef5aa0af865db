//! The supervisor's event queue. Epoll reports descriptors in the order they became ready.

use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::{Errno, Result};

#[derive(Clone, Copy)]
pub enum Source {
    /// A signal or a relay; these are checked on every wake-up.
    Other,
    Door(u32),
    Calls(u32),
    Lifeline(u32),
}

impl Source {
    fn encode(self) -> EventData {
        let (kind, rank) = match self {
            Self::Other => (0, 0),
            Self::Door(rank) => (1, rank),
            Self::Calls(rank) => (2, rank),
            Self::Lifeline(rank) => (3, rank),
        };
        EventData::new_u64(kind << 32 | u64::from(rank))
    }

    fn decode(data: EventData) -> Self {
        let rank = data.u64() as u32;
        match data.u64() >> 32 {
            1 => Self::Door(rank),
            2 => Self::Calls(rank),
            3 => Self::Lifeline(rank),
            _ => Self::Other,
        }
    }
}

pub struct Events {
    epoll: OwnedFd,
    ready: Vec<epoll::Event>,
}

impl Events {
    /// Has room for every source of a job of `size` ranks, so one wait reports all that is ready.
    pub fn new(size: u32) -> Result<Self> {
        let ready = Vec::with_capacity(2 * size as usize + 8);
        Ok(Self { epoll: epoll::create(CreateFlags::CLOEXEC)?, ready })
    }

    pub fn add(&self, fd: impl AsFd, source: Source) -> Result<()> {
        epoll::add(&self.epoll, fd, source.encode(), EventFlags::IN)
    }

    pub fn watch_room(&self, fd: impl AsFd, source: Source, yes: bool) -> Result<()> {
        let flags = if yes { EventFlags::IN | EventFlags::OUT } else { EventFlags::IN };
        epoll::modify(&self.epoll, fd, source.encode(), flags)
    }

    /// Closing alone is not enough while a child that another thread forked shares the descriptor.
    pub fn close(&self, fd: OwnedFd) {
        let _ = epoll::delete(&self.epoll, fd);
    }

    /// Gives nothing if a signal cuts the wait short.
    pub fn wait(&mut self, timeout: Option<Duration>) -> Result<Vec<Source>> {
        let timeout = timeout.and_then(|timeout| Timespec::try_from(timeout).ok());
        match epoll::wait(&self.epoll, spare_capacity(&mut self.ready), timeout.as_ref()) {
            Ok(_) | Err(Errno::INTR) => {
                Ok(self.ready.drain(..).map(|event| Source::decode(event.data)).collect())
            }
            Err(errno) => Err(errno),
        }
    }
}
