//! The client's side of a handshake.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rma_core::Rank;
use rma_core::error::{Cause, Error, Result, system};
use rma_fork::CloseOnFork;
use rma_net::socket;
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::handshake::{Line, Record, Refusal};
use super::listening::unix_socket;
use super::offer::Offer;
use super::{Address, carriers};
use crate::engine::base::Carrier;
use crate::engine::driver::Introduction;
use crate::fds::poll;
use crate::finish::Finish;
use crate::network::Network;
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
        let (network, socket, dialled) = match self.dial_locally(&candidates)? {
            Some(socket) => (Network::None, socket, None),
            // Even if no network is wanted, for the listener can say what is wrong.
            None => {
                let (network, (socket, at)) =
                    (carriers::network(engine), self.dial_tcp(&candidates)?);
                (network, socket, Some(at))
            }
        };
        let (offer, mut line) = (Offer::new(&engine.settings, network, &socket), Line::new(socket));
        let challenge = self.hear(&mut line)?;
        challenge.check_challenge().map_err(|refusal| self.refused(refusal))?;
        let hello = Record::hello(&challenge, secret, peer, engine.incarnation, offer)?;
        line.send(&hello);
        let welcome = self.hear(&mut line)?;
        welcome.check_answer(secret, &hello).map_err(|refusal| self.refused(refusal))?;

        let Line { socket, .. } = line;
        let carrier = if dialled.is_some() {
            let is_fabric =
                offer.uses_fabric_with(welcome.offer).map_err(|why| self.refused(why))?;
            carriers::open_for(engine, &socket, is_fabric)?
        } else {
            carriers::open(engine, Carrier::Shm).map(|()| Carrier::Shm)?
        };
        let (terms, incarnation) =
            (welcome.terms(peer, secret, &hello, offer), welcome.incarnation);
        Ok(Introduction { carrier, socket, terms, incarnation, dialled })
    }

    /// `None` unless the listener can share memory with us.
    fn dial_locally(&self, candidates: &[SocketAddr]) -> Result<Option<CloseOnFork>> {
        if matches!(self.engine.settings.transport, Transport::Tcp | Transport::Fabric) {
            return Ok(None);
        }
        let mut ips = candidates.iter().map(|at| at.ip().to_canonical());
        if let Some(found) = ips.clone().find_map(|ip| self.dial_name(ip).transpose()) {
            return found.map(Some);
        }
        // Listeners of several hosts may have one port and one secret.
        let is_ours = |ip: IpAddr| {
            ip.is_loopback()
                || rma_net::interfaces().is_ok_and(|all| all.iter().any(|it| it.ip == ip))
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
            failure = match dial_within(at, share) {
                Ok(socket) => return Ok((socket, at)),
                Err(Errno::TIMEDOUT) => self.overdue(),
                Err(Errno::CONNREFUSED) => self.refused("nothing listens there"),
                Err(error @ Errno::MFILE) => system("open a socket", error),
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

/// The socket is closed in a child of `fork` from the start, unlike one of the standard library's.
fn dial_within(at: SocketAddr, time: Duration) -> rustix::io::Result<CloseOnFork> {
    let (socket, deadline) = (socket::open(at)?, Instant::now() + time);
    while !socket::dial(&socket, at)? {
        let left = deadline.checked_duration_since(Instant::now()).ok_or(Errno::TIMEDOUT)?;
        poll(&mut [PollFd::new(&socket, PollFlags::OUT)], Some(left));
    }
    Ok(socket)
}
