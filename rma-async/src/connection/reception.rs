//! The listener's side of handshakes, all of which share one thread.

use std::collections::VecDeque;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rma_core::error::{Error, ErrorKind};
use rma_fork::CloseOnFork;
use rma_net::socket::FLAGS;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::carriers;
use super::handshake::{Line, Record, Refusal};
use super::listening::unix_socket;
use super::offer::Offer;
use crate::engine::base::Carrier;
use crate::engine::driver::{Introduction, ListenerId};
use crate::fds::{EventFd, poll};
use crate::network::Network;
use crate::progress::Engine;

/// Handshakes at once. Further callers wait in the kernel's queue.
const MOST_HANDSHAKES: usize = 256;
/// While there are that many, each has this long, so that silent ones hold up the rest but little.
const CROWDED_PATIENCE: Duration = Duration::from_secs(1);
/// The pause after an accept has failed in a way that would only repeat.
const PAUSE: Duration = Duration::from_millis(10);

pub(super) struct Reception {
    engine: Arc<Engine>,
    id: ListenerId,
    secret: u128,
    /// TCP, and then the Unix socket if memory may be shared.
    doors: Vec<CloseOnFork>,
    /// The oldest first.
    callers: VecDeque<Caller>,
    /// Closed to make room when we are out of fds, so that a caller can be told so.
    spare: Option<CloseOnFork>,
}

struct Caller {
    line: Line,
    is_local: bool,
    challenge: Box<Record>,
    since: Instant,
}

fn refuse(line: &Line, refusal: impl Into<Refusal>) {
    let refusal = refusal.into();
    rma_core::log!(warn, why = refusal.why, "refused a connection");
    line.send(&Record::refusal(&refusal));
}

/// What the client is told of a failure on our side.
fn excuse(error: Error) -> Refusal {
    let why = match error.kind() {
        ErrorKind::Closed => "it has stopped taking connections".into(),
        _ => error.to_string(),
    };
    Refusal { why, is_limit: error.kind() == ErrorKind::Limit }
}

impl Reception {
    pub(super) fn new(
        engine: Arc<Engine>,
        id: ListenerId,
        secret: u128,
        tcp: CloseOnFork,
        unix: Option<CloseOnFork>,
    ) -> Self {
        let doors = [tcp].into_iter().chain(unix).collect();
        Self { engine, id, secret, doors, callers: VecDeque::new(), spare: unix_socket().ok() }
    }

    pub(super) fn run(mut self, stop: &EventFd) {
        loop {
            let is_full = self.callers.len() >= MOST_HANDSHAKES;
            let patience =
                if is_full { CROWDED_PATIENCE } else { self.engine.settings.peer_timeout };
            let doors = &self.doors[..if is_full { 0 } else { self.doors.len() }];
            let sockets =
                self.callers.iter().map(|caller| &caller.line.socket).chain(doors).map(AsFd::as_fd);
            let mut fds: Vec<_> = sockets
                .chain([stop.as_fd()])
                .map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN))
                .collect();
            poll(
                &mut fds,
                self.callers.front().map(|oldest| patience.saturating_sub(oldest.since.elapsed())),
            );
            let mut ready: VecDeque<bool> = fds.iter().map(|fd| !fd.revents().is_empty()).collect();
            if ready.pop_back() == Some(true) {
                return;
            }
            // Not later, or the time that we take over one caller would count against the next.
            let now = Instant::now();
            for caller in std::mem::take(&mut self.callers) {
                match ready.pop_front() {
                    Some(true) => self.hear(caller),
                    _ if now - caller.since < patience => self.callers.push_back(caller),
                    _ => refuse(&caller.line, format!("the handshake took more than {patience:?}")),
                }
            }
            for door in (0..ready.len()).filter(|&door| ready[door]) {
                self.open_door(door);
            }
        }
    }

    fn accept(&self, door: usize) -> rustix::io::Result<Line> {
        CloseOnFork::open(|| rustix::net::accept_with(&self.doors[door], FLAGS)).map(Line::new)
    }

    fn open_door(&mut self, door: usize) {
        for _ in self.callers.len()..MOST_HANDSHAKES {
            match self.accept(door) {
                Ok(line) => self.challenge(line, door > 0),
                Err(Errno::AGAIN) => return,
                Err(Errno::CONNABORTED | Errno::INTR) => {}
                Err(Errno::MFILE | Errno::NFILE) if self.spare.take().is_some() => {
                    let why = "it has too many open files; raise `ulimit -n` there".into();
                    _ = self
                        .accept(door)
                        .map(|line| refuse(&line, Refusal { why, is_limit: true }));
                    self.spare = unix_socket().ok();
                    return;
                }
                Err(_) => {
                    std::thread::sleep(PAUSE);
                    self.spare = unix_socket().ok();
                    return;
                }
            }
        }
    }

    fn challenge(&mut self, line: Line, is_local: bool) {
        if is_local && !rma_shm::is_same_user(&line.socket) {
            return refuse(&line, "the processes belong to different users");
        }
        match Record::challenge() {
            Ok(challenge) => {
                line.send(&challenge);
                self.callers.push_back(Caller {
                    line,
                    is_local,
                    challenge: challenge.into(),
                    since: Instant::now(),
                });
            }
            Err(error) => refuse(&line, excuse(error)),
        }
    }

    fn hear(&mut self, mut caller: Caller) {
        match caller.line.receive() {
            Ok(Some(hello)) => self.admit(caller, &hello),
            Ok(None) => self.callers.push_back(caller),
            Err(refusal) => refuse(&caller.line, refusal),
        }
    }

    fn admit(&self, caller: Caller, hello: &Record) {
        let Self { engine, id, secret, .. } = self;
        let admitted = hello.check_answer(*secret, &caller.challenge).and_then(|()| {
            let (offer, carrier) = self.agree(&caller, hello.offer)?;
            Ok((offer, carrier, engine.lock().connections().reserve(Some(*id)).map_err(excuse)?))
        });
        let (offer, carrier, peer) = match admitted {
            Ok(admitted) => admitted,
            Err(refusal) => return refuse(&caller.line, refusal),
        };
        caller.line.send(&Record::welcome(hello, *secret, peer, engine.incarnation, offer));
        let (socket, terms) = (caller.line.socket, hello.terms(peer, *secret, hello, offer));
        let introduction =
            Introduction { carrier, socket, terms, incarnation: hello.incarnation, dialled: None };
        engine.lock().connections().introduce(peer, Ok(introduction));
    }

    /// Our offer, and the carrier that it and `theirs` come to.
    fn agree(&self, caller: &Caller, theirs: Offer) -> Result<(Offer, Carrier), Refusal> {
        let (engine, socket) = (&self.engine, &caller.line.socket);
        if caller.is_local {
            return Ok((Offer::new(&engine.settings, Network::None, socket), Carrier::Shm));
        }
        let ours = Offer::new(&engine.settings, carriers::network(engine), socket);
        let is_fabric = theirs.uses_fabric_with(ours)?;
        let carrier = carriers::open_for(engine, socket, is_fabric).map_err(excuse);
        carrier.map(|carrier| (ours, carrier)).map_err(|Refusal { why, is_limit }| {
            let why = if is_fabric { format!("it cannot open the fabric: {why}") } else { why };
            Refusal { why, is_limit }
        })
    }
}
