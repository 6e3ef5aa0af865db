//! Requests and replies over the launcher's socket, bounded in length and time.

use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

use super::Line;
use crate::PmiError;

/// Well above any reply to what we send.
const MAX_REPLY: usize = 4096;
/// How much of a bad reply an error shows.
const MAX_QUOTE: usize = 120;

/// The exchange under way.
#[derive(Clone, Copy)]
pub struct Call {
    action: &'static str,
    start: Instant,
    patience: Option<Duration>,
}

impl Call {
    pub fn new(action: &'static str, patience: Option<Duration>) -> Self {
        Self { action, start: Instant::now(), patience }
    }

    pub fn malformed(self, reply: &[u8]) -> PmiError {
        let reply = String::from_utf8_lossy(&reply[..reply.len().min(MAX_QUOTE)]).into_owned();
        PmiError::Malformed { action: self.action, reply }
    }

    pub fn accepted(self, reply: Line) -> Result<Line, PmiError> {
        if reply.is_refusal() {
            return Err(PmiError::Refused { action: self.action, reason: reply.text().into() });
        }
        Ok(reply)
    }

    pub fn field<T: std::str::FromStr>(self, reply: &Line, name: &str) -> Result<T, PmiError> {
        let value = reply.field(name).and_then(|value| value.parse().ok());
        value.ok_or_else(|| self.malformed(reply.text().as_bytes()))
    }

    fn time_left(self) -> Result<Option<Timespec>, PmiError> {
        let Some(patience) = self.patience else { return Ok(None) };
        let silent = PmiError::Silent { action: self.action, seconds: patience.as_secs() };
        Ok(patience.checked_sub(self.start.elapsed()).ok_or(silent)?.try_into().ok())
    }
}

#[derive(Debug)]
pub struct Link {
    socket: OwnedFd,
    unread: Vec<u8>,
    /// Replies carry no request number, so after one goes astray the next could be mistaken for it.
    broken: Option<PmiError>,
}

impl Link {
    pub fn new(socket: OwnedFd) -> Self {
        Self { socket, unread: Vec::new(), broken: None }
    }

    /// Sends a line and returns the reply, which has the command `expected` but may be a refusal.
    pub fn ask(&mut self, call: Call, request: &str, expected: &str) -> Result<Line, PmiError> {
        self.unless_broken(|link| link.write(call, format!("{request}\n").as_bytes()))?;
        self.expect(call, expected)
    }

    pub fn expect(&mut self, call: Call, expected: &str) -> Result<Line, PmiError> {
        self.unless_broken(|link| {
            let bytes = link.read_line(call)?;
            let line = Line::parse(&bytes).filter(|line| line.field("cmd") == Some(expected));
            line.ok_or_else(|| call.malformed(&bytes))
        })
    }

    fn unless_broken<T>(
        &mut self,
        step: impl FnOnce(&mut Self) -> Result<T, PmiError>,
    ) -> Result<T, PmiError> {
        if let Some(error) = &self.broken {
            return Err(error.clone());
        }
        step(self).inspect_err(|error| self.broken = Some(error.clone()))
    }

    fn write(&self, call: Call, mut bytes: &[u8]) -> Result<(), PmiError> {
        while !bytes.is_empty() {
            match send(&self.socket, bytes, SendFlags::NOSIGNAL | SendFlags::DONTWAIT) {
                Ok(len) => bytes = &bytes[len..],
                Err(Errno::AGAIN | Errno::INTR) => self.wait(call, PollFlags::OUT)?,
                Err(_) => return Err(PmiError::LauncherLost),
            }
        }
        Ok(())
    }

    fn read_line(&mut self, call: Call) -> Result<Vec<u8>, PmiError> {
        let mut buffer = [0; MAX_REPLY];
        loop {
            if let Some(end) = self.unread.iter().position(|&byte| byte == b'\n') {
                return Ok(self.unread.drain(..=end).take(end).collect());
            }
            let room = &mut buffer[self.unread.len()..];
            if room.is_empty() {
                return Err(call.malformed(&self.unread));
            }
            match recv(&self.socket, &mut *room, RecvFlags::DONTWAIT) {
                Ok((len @ 1.., _)) => self.unread.extend(&room[..len]),
                Err(Errno::AGAIN | Errno::INTR) => self.wait(call, PollFlags::IN)?,
                Ok(_) | Err(_) => return Err(PmiError::LauncherLost),
            }
        }
    }

    /// May return early; the caller tries again, and the next wait notices the deadline.
    fn wait(&self, call: Call, events: PollFlags) -> Result<(), PmiError> {
        match poll(&mut [PollFd::new(&self.socket, events)], call.time_left()?.as_ref()) {
            Ok(_) | Err(Errno::INTR) => Ok(()),
            Err(cause) => Err(PmiError::System { action: call.action, cause: cause.to_string() }),
        }
    }
}
