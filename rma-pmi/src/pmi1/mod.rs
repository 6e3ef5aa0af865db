//! The client of the PMI-1 wire protocol.
//!
//! The job has one store of short strings. A value is cut into pieces that fit, and piece `I` of a
//! rank's key is stored as `KEY.RANK.I`.

#[cfg(test)]
mod fake;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
mod inherit;
mod line;
mod link;
#[cfg(test)]
mod tests;

use std::io;
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

pub use line::Line;
use line::{decode_piece, encode_piece};
use link::{Call, Link};

use crate::PmiError;
use crate::client::{MAX_VALUE, PARTING, PATIENCE, Store};

/// Slurm reads a request into 1024 bytes, although it advertises values of that length.
const MAX_REQUEST: usize = 1000;
const JOIN: &str = "join the job";

#[derive(Debug)]
pub struct Session {
    link: Link,
    patience: Duration,
    rank: u32,
    size: u32,
    store: String,
    /// Both limits count a C string's terminator.
    key_limit: usize,
    value_limit: usize,
}

impl Session {
    /// Joins over an inherited socket.
    pub fn inherit(fd: i32, rank: u32, size: u32) -> Result<Self, PmiError> {
        Self::greet(Link::new(inherit::claim(fd)?), rank, size, PATIENCE)
    }

    /// Joins over TCP, where the launcher trades `id` for the rank and the size.
    pub fn dial(address: &str, id: u32) -> Result<Self, PmiError> {
        let socket = connect(address).map_err(|cause| PmiError::Unreachable {
            address: address.into(),
            cause: cause.to_string(),
        })?;
        let mut link = Link::new(socket.into());
        let call = Call::new(JOIN, Some(PATIENCE));
        call.accepted(link.ask(call, &format!("cmd=initack pmiid={id}"), "initack")?)?;
        let mut setting = |name| call.field::<u32>(&link.expect(call, "set")?, name);
        let (size, rank, _) = (setting("size")?, setting("rank")?, setting("debug")?);
        if rank >= size {
            return Err(call.malformed(format!("size={size} rank={rank}").as_bytes()));
        }
        Self::greet(link, rank, size, PATIENCE)
    }

    fn greet(mut link: Link, rank: u32, size: u32, patience: Duration) -> Result<Self, PmiError> {
        let call = Call::new(JOIN, Some(patience));
        let mut ask = |request, expected| call.accepted(link.ask(call, request, expected)?);
        ask("cmd=init pmi_version=1 pmi_subversion=1", "response_to_init")?;
        let limits = ask("cmd=get_maxes", "maxes")?;
        let key_limit = call.field(&limits, "keylen_max")?;
        let value_limit = call.field(&limits, "vallen_max")?;
        let store = call.field(&ask("cmd=get_my_kvsname", "my_kvsname")?, "kvsname")?;
        Ok(Self { link, patience, rank, size, store, key_limit, value_limit })
    }

    /// The words that name a piece in a request.
    fn address(&self, rank: u32, key: &str, piece: usize) -> Result<String, PmiError> {
        let name = format!("{key}.{rank}.{piece}");
        if name.len() >= self.key_limit {
            return Err(PmiError::NoRoom { key: key.into() });
        }
        Ok(format!("kvsname={} key={name}", self.store))
    }
}

impl Store for Session {
    fn rank(&self) -> u32 {
        self.rank
    }

    fn size(&self) -> u32 {
        self.size
    }

    fn put(&mut self, key: &str, mut value: &[u8]) -> Result<(), PmiError> {
        for index in 0.. {
            let start = format!("cmd=put {} value=", self.address(self.rank, key, index)?);
            let limit = self.value_limit.min(MAX_REQUEST.saturating_sub(start.len()));
            // Two digits for each byte, after setting aside the mark and the terminator.
            let room = limit.saturating_sub(2) / 2;
            if room == 0 {
                return Err(PmiError::NoRoom { key: key.into() });
            }
            let piece;
            (piece, value) = value.split_at(room.min(value.len()));
            let request = start + &encode_piece(piece, value.is_empty());
            let call = Call::new("publish a value", Some(self.patience));
            call.accepted(self.link.ask(call, &request, "put_result")?)?;
            if value.is_empty() {
                break;
            }
        }
        Ok(())
    }

    fn barrier(&mut self) -> Result<(), PmiError> {
        let call = Call::new("pass the launcher's barrier", None);
        call.accepted(self.link.ask(call, "cmd=barrier_in", "barrier_out")?).map(drop)
    }

    fn get(&mut self, rank: u32, key: &str) -> Result<Vec<u8>, PmiError> {
        let mut value = Vec::new();
        // Every piece but the last adds a byte, so `MAX_VALUE` bounds the loop.
        for index in 0.. {
            let request = format!("cmd=get {}", self.address(rank, key, index)?);
            let call = Call::new("fetch a value", Some(self.patience));
            let reply = self.link.ask(call, &request, "get_result")?;
            if reply.is_refusal() {
                return Err(PmiError::MissingKey {
                    rank,
                    key: key.into(),
                    reason: reply.text().into(),
                });
            }
            let piece = reply.field("value").and_then(decode_piece);
            let (bytes, last) = piece
                .filter(|(bytes, _)| value.len() + bytes.len() <= MAX_VALUE)
                .ok_or_else(|| call.malformed(reply.text().as_bytes()))?;
            value.extend(bytes);
            if last {
                break;
            }
        }
        Ok(value)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        let call = Call::new("leave the job", Some(self.patience.min(PARTING)));
        // On failure the launcher reports an unclean exit, which is all that we could do.
        let _ = self.link.ask(call, "cmd=finalize", "finalize_ack");
    }
}

fn connect(address: &str) -> io::Result<TcpStream> {
    let mut failure = io::Error::other("the name has no address");
    for address in address.to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, PATIENCE) {
            Ok(socket) => return socket.set_nodelay(true).map(|()| socket),
            Err(error) => failure = error,
        }
    }
    Err(failure)
}
