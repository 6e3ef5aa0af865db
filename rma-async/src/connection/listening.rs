//! Opens and closes the sockets at which a listener takes handshakes.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::thread::JoinHandle;

use rma_core::error::{Result, invalid, system};
use rma_fork::CloseOnFork;
use rma_net::socket::{self, BACKLOG, FLAGS};
use rma_os::typed;
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};

use super::reception::Reception;
use super::{Address, carriers};
use crate::engine::base::Carrier;
use crate::engine::driver::ListenerId;
use crate::fds::{EventFd, new_eventfd};
use crate::network::{self, Network};
use crate::progress::Handle;
use crate::settings::{Place, Transport};

/// The most hexadecimal digits in a row that an error repeats: a port with a digit too many.
const LONGEST_SHOWN: usize = 6;

/// The sockets and the thread of a listener.
pub(crate) struct Listening {
    pub(crate) handle: Arc<Handle>,
    pub(crate) id: ListenerId,
    pub(crate) address: Address,
    stop: Arc<EventFd>,
    thread: Option<JoinHandle<()>>,
}

pub(super) fn unix_socket() -> rustix::io::Result<CloseOnFork> {
    CloseOnFork::open(|| {
        rustix::net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None)
    })
}

/// The place and the secret that `text` asks for.
fn parse(text: &str) -> Result<Address> {
    if text.contains('/') {
        return Address::parse(text).map_err(|why| {
            invalid(format!(
                "cannot listen: give HOST:PORT, such as 127.0.0.1:0, or a whole address, which is \
                 rma://HOST:PORT/SECRET, but this one {why}"
            ))
        });
    }
    let place = Place::parse(typed::trim(text)).ok_or_else(|| {
        let text = without_secrets(text);
        invalid(format!("cannot listen at {text:?}, which is not HOST:PORT, such as 127.0.0.1:0"))
    })?;
    let mut secret = [0; 16];
    getrandom::fill(&mut secret).map_err(|error| system("get random bytes", error))?;
    Ok(Address { place, secret: u128::from_le_bytes(secret) })
}

/// Hides each run of hexadecimal digits that is longer than a port, as in a mangled address.
fn without_secrets(text: &str) -> String {
    let hide = |piece: &str| {
        let rest = piece.trim_start_matches(|c: char| c.is_ascii_hexdigit());
        if piece.len() - rest.len() > LONGEST_SHOWN {
            format!("SECRET{rest}")
        } else {
            piece.into()
        }
    };
    text.split_inclusive(|c: char| !c.is_ascii_hexdigit()).map(hide).collect()
}

/// Listens at the first of `candidates` that will do.
fn bind(candidates: &[SocketAddr]) -> std::io::Result<(CloseOnFork, SocketAddr)> {
    let mut failure = Errno::ADDRNOTAVAIL;
    let bound =
        candidates.iter().find_map(|&at| socket::listen(at).map_err(|error| failure = error).ok());
    Ok(bound.ok_or(failure)?)
}

/// Says what clients can reach a wildcard by. If that is an IPv6 address, the wildcard covers both families.
fn resolve_wildcard(handle: &Handle, candidates: &mut [SocketAddr]) -> Result<Option<IpAddr>> {
    let [wildcard] = candidates else { return Ok(None) };
    if !wildcard.ip().is_unspecified() {
        return Ok(None);
    }
    // libfabric judges the names when the first client comes.
    let is_fabric_only = Network::wanted(&handle.settings) == Network::FabricOnly;
    let ip = network::interfaces(&handle.settings, is_fabric_only)?[0].ip;
    if ip.is_ipv6() {
        wildcard.set_ip(Ipv6Addr::UNSPECIFIED.into());
    }
    Ok(Some(ip))
}

impl Listening {
    pub(crate) fn open(handle: &Arc<Handle>, text: &str) -> Result<Self> {
        let Address { place, secret } = parse(text)?;
        handle.lock().connections().carrier(Carrier::Shm)?;
        let failed = |error: std::io::Error| match Errno::from_io_error(&error) {
            Some(Errno::MFILE | Errno::NFILE | Errno::NOMEM) => {
                system(format!("listen at {place}"), error)
            }
            _ => invalid(format!("cannot listen at {place}: {error}")),
        };
        let mut candidates = place.resolve().map_err(failed)?;
        let reachable = resolve_wildcard(handle, &mut candidates)?;
        let (tcp, bound) = bind(&candidates).map_err(failed)?;
        let at = reachable.map_or(bound, |ip| SocketAddr::new(ip, bound.port()));
        let address = match handle.settings.advertised.clone() {
            Some(Place { host, port: 0 }) => {
                Address { place: Place { host, port: at.port() }, secret }
            }
            told => Address { place: told.unwrap_or(at.into()), secret },
        };
        let unix = match handle.settings.transport {
            // No client could come otherwise, so a missing libfabric is an error now.
            Transport::Fabric => {
                carriers::open(handle, carriers::fabric_at(handle, at.ip())).map(|()| None)?
            }
            Transport::Tcp => None,
            _ => {
                carriers::open(handle, Carrier::Shm)?;
                let socket = unix_socket().and_then(|socket| {
                    rustix::net::bind(&socket, &address.local_name(bound.ip(), &handle.settings))?;
                    rustix::net::listen(&socket, BACKLOG).map(|()| socket)
                });
                Some(socket.map_err(|error| failed(error.into()))?)
            }
        };
        let (stop, id) = (Arc::new(new_eventfd()?), handle.lock().connections().open_listener()?);
        let reception = Reception::new(handle.engine.clone(), id, secret, tcp, unix);
        let mut this =
            Self { handle: handle.clone(), id, address, stop: stop.clone(), thread: None };
        let thread = rma_os::thread::spawn("rma-listen", move || reception.run(&stop));
        let thread = thread.inspect_err(|_| this.close());
        this.thread = Some(thread.map_err(|error| system("start a thread", error))?);
        rma_core::log!(debug, address = ?this.address, "listening");
        Ok(this)
    }

    /// Frees the port, and closes the connections that have not been accepted.
    pub(crate) fn close(&mut self) {
        self.handle.lock().connections().close_listener(self.id);
        if self.handle.is_inherited() {
            // The thread is in the parent alone.
            return std::mem::forget(self.thread.take());
        }
        self.stop.ring();
        // Waiting for it means that the port is free. A waker that it runs may be what drops us.
        if let Some(thread) =
            self.thread.take().filter(|it| it.thread().id() != std::thread::current().id())
        {
            _ = thread.join();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "00112233445566778899aabbccddeeff";

    #[test]
    fn a_place_is_read_through_marks_quotes_and_line_ends() {
        for form in ["\u{feff}_\r\n", "\"_\"", " '_'\r", "_\u{200b}"] {
            for text in ["[::1]:80".into(), format!("rma://[::1]:80/{SECRET}")] {
                assert_eq!(parse(&form.replace('_', &text)).unwrap().place.to_string(), "[::1]:80");
            }
        }
    }

    #[test]
    fn a_malformed_place_is_refused_with_the_cause_and_without_a_secret() {
        for (text, cause) in [
            ("node:\u{200b}80".into(), r"node:\u{200b}80"),
            ("tcp://node:80".into(), "give HOST:PORT"),
            (SECRET.into(), "\"SECRET\""),
            (format!(r"rma:\\node:80\{SECRET}"), "node:80"),
            (format!("node:80 {SECRET}\n"), r"node:80 SECRET\n"),
            (format!("node:80/{SECRET}"), "starts otherwise"),
        ] {
            let error = parse(&text).unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("112233"), "{error}");
        }
    }
}
