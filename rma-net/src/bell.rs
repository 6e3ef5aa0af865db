//! The one fd that the progress task sleeps on: handshake sockets, a timer, and the *queue*.
//!
//! The queue is the fd that shows traffic: a completion queue, or an epoll set of sockets. The fabric has one for each rail. It is readable on
//! every packet. While somebody polls, that would wake the task each time for nothing, so it is watched
//! only from an `arm` until the polling starts again.

use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use rma_core::error::{Result, system};
use rma_os::eventfd::EventFd;
use rustix::event::Timespec;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags};

/// Epoll tokens. A link's token is its peer's rank.
pub const FIRST_STRANGER: u64 = 1 << 32;
pub const DOOR: u64 = u64::MAX;
pub const QUEUE: u64 = u64::MAX - 1;
pub const TIMER: u64 = u64::MAX - 2;
const RING: u64 = u64::MAX - 3;

/// More polls than this since the last `arm` are not the task's own, on its way to sleep and back.
const POLLS_WHILE_WATCHED: u32 = 16;

/// The fds of the queue.
pub trait Queues<'a>: IntoIterator<Item = BorrowedFd<'a>> {}

impl<'a, T: IntoIterator<Item = BorrowedFd<'a>>> Queues<'a> for T {}

pub struct Bell {
    pub epoll: Arc<OwnedFd>,
    eventfd: EventFd,
    timer: OwnedFd,
    due: Option<Instant>,
    /// The task may be asleep, and counts on the fd for any news.
    is_armed: bool,
    /// Polls left until the queue's fd is no longer watched. Zero means that it is not.
    watch: u32,
}

impl Bell {
    pub const FDS: usize = 3;

    pub fn new<'a>(queues: impl Queues<'a>) -> Result<Self> {
        let open = || {
            let epoll = Arc::new(epoll::create(CreateFlags::CLOEXEC)?);
            let eventfd = EventFd::new()?;
            let timer = rustix::time::timerfd_create(
                TimerfdClockId::Monotonic,
                TimerfdFlags::CLOEXEC | TimerfdFlags::NONBLOCK,
            )?;
            epoll::add(&epoll, &eventfd, EventData::new_u64(RING), EventFlags::IN)?;
            epoll::add(&epoll, &timer, EventData::new_u64(TIMER), EventFlags::IN)?;
            for queue in queues {
                epoll::add(&epoll, queue, EventData::new_u64(QUEUE), EventFlags::empty())?;
            }
            Ok(Self { epoll, eventfd, timer, due: None, is_armed: false, watch: 0 })
        };
        open().map_err(|error: rustix::io::Errno| system("wait for the network", error))
    }

    fn watch_queues<'a>(&self, queues: impl Queues<'a>, events: EventFlags) {
        for queue in queues {
            // It fails only for an fd that is not in the set.
            let _ = epoll::modify(&self.epoll, queue, EventData::new_u64(QUEUE), events);
        }
    }

    pub fn arm<'a>(&mut self, queues: impl Queues<'a>) {
        self.is_armed = true;
        let mut queues = queues.into_iter().peekable();
        if queues.peek().is_some() {
            self.watch_for(queues, POLLS_WHILE_WATCHED);
        }
    }

    /// Watches the queue through the one poll that follows any arming, and no longer unless the task is asleep.
    pub fn arm_briefly(&mut self, queue: BorrowedFd<'_>) {
        self.watch_for([queue], 2);
    }

    fn watch_for<'a>(&mut self, queues: impl Queues<'a>, polls: u32) {
        if self.watch == 0 {
            self.watch_queues(queues, EventFlags::IN);
        }
        self.watch = self.watch.max(polls);
    }

    /// Counts a poll of the queue.
    #[inline]
    pub fn on_poll<'a>(&mut self, queues: impl Queues<'a>) {
        if self.watch == 1 {
            self.watch_queues(queues, EventFlags::empty());
            self.ring();
        }
        self.watch = self.watch.saturating_sub(1);
    }

    /// Wakes the task if it may be asleep, for something has happened that the fd will not show.
    #[inline]
    pub fn ring(&mut self) {
        if std::mem::take(&mut self.is_armed) {
            self.eventfd.ring();
        }
    }

    /// Makes sure that [`TIMER`] comes up no later than `due`.
    pub fn ring_by(&mut self, due: Instant) {
        if self.due.is_none_or(|set| due < set) {
            self.due = Some(due);
            // Zero would turn the timer off.
            let left = due
                .saturating_duration_since(Instant::now())
                .max(std::time::Duration::from_nanos(1));
            let once = Itimerspec {
                it_interval: Timespec::default(),
                it_value: left.try_into().unwrap_or_default(),
            };
            let _ = rustix::time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &once);
        }
    }

    /// Takes the tokens that have come up. The caller polls afterwards, and sees to a new `arm`.
    pub fn take_tokens<'a>(
        &mut self,
        room: &'a mut [MaybeUninit<epoll::Event>],
    ) -> impl Iterator<Item = u64> + use<'a> {
        self.is_armed = false;
        let ready = epoll::wait(&self.epoll, room, Some(&Timespec::default()))
            .map_or(&[][..], |(ready, _)| ready);
        for event in ready {
            match event.data.u64() {
                RING => self.eventfd.clear(),
                TIMER => {
                    self.due = None;
                    _ = rustix::io::read(&self.timer, &mut [0; 8]);
                }
                _ => {}
            }
        }
        ready.iter().map(|event| event.data.u64()).filter(|&token| token != RING)
    }
}
