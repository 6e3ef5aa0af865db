//! The client's side of a handshake.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Instant;

use rma_core::Rank;
use rma_core::error::{Cause, Error, Result, system};
use rma_fork::CloseOnFork;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::handshake::{Line, Record, Refusal};
use super::listening::unix_socket;
use super::{Address, carriers};
use crate::engine::base::Carrier;
use crate::engine::driver::Introduction;
use crate::fds::poll;
use crate::finish::Finish;
use crate::progress::{Engine, Handle};
use crate::{Operation, Transport};

/// Starts to connect. `finish` is given the handle of the new connection.
pub(crate) fn connect<T>(
    handle: &Arc<Handle>,
    address: &Address,
    finish: Finish<T, Error>,
) -> Operation<T> {
    let reserved = handle.lock().connections().reserve(None);
    let peer = match reserved {
        Ok(peer) => peer,
        Err(error) => return Operation::refused(error),
    };
    let connecting = Operation::start(
        &handle.connect(peer),
        |driver| driver.connections().start_connect(peer),
        finish,
    );
    let (engine, address) = (handle.engine.clone(), address.clone());
    let thread = rma_os::thread::spawn("rma-connect", move || {
        let deadline = Instant::now() + engine.settings.peer_timeout;
        let outcome = Dial { engine: &engine, address, deadline }.shake_hands(peer);
        engine.lock().connections().introduce(peer, outcome);
    });
    if let Err(error) = thread {
        handle.lock().connections().introduce(peer, Err(system("start a thread", error)));
    }
    connecting
}

struct Dial<'a> {
    engine: &'a Engine,
    address: Address,
    deadline: Instant,
}

impl Dial<'_> {
    fn refused(&self, refusal: impl Into<Refusal>) -> Error {
        let (Refusal { why, is_limit }, address) = (refusal.into(), self.address.place.to_string());
        let error = Cause::Refused { address, why };
        if is_limit { Cause::Limit(error.to_string()) } else { error }.into()
    }

    fn overdue(&self) -> Error {
        let timeout = self.engine.settings.peer_timeout;
        self.refused(format!("it does not answer within RMA_PEER_TIMEOUT, which is {timeout:?}"))
    }

    fn shake_hands(&self, peer: Rank) -> Result<Introduction> {
        let (engine, secret) = (self.engine, self.address.secret);
        let candidates =
            self.address.place.resolve().map_err(|error| self.refused(error.to_string()))?;
        let (socket, dialled) = match self.dial_locally(&candidates)? {
            Some(socket) => (socket, None),
            // Even if the fabric is not wanted, for the listener can say what is wrong.
            None => self.dial_tcp(&candidates).map(|(socket, at)| (socket, Some(at)))?,
        };
        let mut line = Line::new(socket);
        let challenge = self.hear(&mut line)?;
        challenge.check_challenge().map_err(|refusal| self.refused(refusal))?;
        let (ours, shuns_fabric) =
            (engine.incarnation, engine.settings.transport == Transport::Shm);
        let hello = Record::hello(&challenge, secret, peer, ours, shuns_fabric)?;
        line.send(&hello);
        let welcome = self.hear(&mut line)?;
        welcome.check_answer(secret, &hello).map_err(|refusal| self.refused(refusal))?;

        let Line { socket, .. } = line;
        let carrier =
            dialled.map_or(Ok(Carrier::Shm), |_| carriers::fabric_for(engine, &socket))?;
        carriers::open(engine, carrier)?;
        let (terms, incarnation) = (welcome.terms(peer, secret, &hello), welcome.incarnation);
        Ok(Introduction { carrier, socket, terms, incarnation, dialled })
    }

    /// `None` unless the listener can share memory with us.
    fn dial_locally(&self, candidates: &[SocketAddr]) -> Result<Option<CloseOnFork>> {
        if self.engine.settings.transport == Transport::Fabric {
            return Ok(None);
        }
        let mut ips = candidates.iter().map(|at| at.ip().to_canonical());
        if let Some(found) = ips.clone().find_map(|ip| self.dial_name(ip).transpose()) {
            return found.map(Some);
        }
        // Listeners of several hosts may have one port and one secret.
        let is_ours = |ip: IpAddr| {
            ip.is_loopback()
                || rma_fabric::interfaces().is_ok_and(|all| all.iter().any(|it| it.ip == ip))
        };
        if ips.any(is_ours) { self.dial_name(Ipv4Addr::UNSPECIFIED.into()) } else { Ok(None) }
    }

    fn dial_name(&self, bound: IpAddr) -> Result<Option<CloseOnFork>> {
        let socket = unix_socket().map_err(|error| system("open a socket", error))?;
        match rustix::net::connect(&socket, &self.address.local_name(bound, &self.engine.settings))
        {
            // Another user may have taken the name of a listener that is gone.
            Ok(()) => Ok(Some(socket).filter(rma_shm::is_same_user)),
            Err(Errno::AGAIN) => Err(self.refused(Refusal {
                why: "too many clients are waiting for it".into(),
                is_limit: true,
            })),
            Err(_) => Ok(None),
        }
    }

    fn dial_tcp(&self, candidates: &[SocketAddr]) -> Result<(CloseOnFork, SocketAddr)> {
        let mut failure = self.refused("its name has no address");
        for (index, &at) in candidates.iter().enumerate() {
            let share = self.deadline.saturating_duration_since(Instant::now())
                / (candidates.len() - index) as u32;
            let stream = TcpStream::connect_timeout(&at, share);
            failure = match stream.and_then(|stream| stream.set_nonblocking(true).map(|()| stream))
            {
                Ok(stream) => return Ok((OwnedFd::from(stream).into(), at)),
                Err(error) if share.is_zero() || error.kind() == std::io::ErrorKind::TimedOut => {
                    self.overdue()
                }
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionRefused => {
                    self.refused("nothing listens there")
                }
                Err(error) if Errno::from_io_error(&error) == Some(Errno::MFILE) => {
                    system("open a socket", error)
                }
                Err(error) => self.refused(error.to_string()),
            };
        }
        Err(failure)
    }

    fn hear(&self, line: &mut Line) -> Result<Record> {
        loop {
            if let Some(record) = line.receive().map_err(|refusal| self.refused(refusal))? {
                return Ok(record);
            }
            let left = self
                .deadline
                .checked_duration_since(Instant::now())
                .ok_or_else(|| self.overdue())?;
            poll(&mut [PollFd::new(&line.socket, PollFlags::IN)], Some(left));
        }
    }
}
