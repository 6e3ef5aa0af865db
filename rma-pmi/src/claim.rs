//! Keeps a rank's children from joining in its place.
//!
//! A child inherits the launcher's variables, and a launcher takes it for the rank itself: the
//! child then waits for ever in a barrier, or breaks one of its parent's. So the rank binds an
//! abstract socket named after its place in the job. The name is free again when the rank ends.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::sync::{Mutex, PoisonError};
use std::{env, fs, io};

use sha2::{Digest, Sha256};

use crate::PmiError;
use crate::detect::{Offer, PMIX_SERVERS};

/// Claims this process's place for as long as it lives. It may do so more than once.
pub fn claim(offer: &Offer) -> Result<(), PmiError> {
    static HELD: Mutex<Option<UnixDatagram>> = Mutex::new(None);
    let mut held = HELD.lock().unwrap_or_else(PoisonError::into_inner);
    let Some(place) = place(offer).filter(|_| held.is_none()) else { return Ok(()) };
    let name = format!("rma-rank-{:x}", Sha256::digest(place));
    let socket = SocketAddr::from_abstract_name(name).and_then(|at| UnixDatagram::bind_addr(&at));
    *held = Some(socket.map_err(|cause| match cause.kind() {
        io::ErrorKind::AddrInUse => PmiError::Taken,
        _ => PmiError::System { action: "join the job", cause: cause.to_string() },
    })?);
    Ok(())
}

/// What tells this rank from all others on the host. `None` if it has no socket to join by.
fn place(offer: &Offer) -> Option<String> {
    Some(match offer {
        Offer::Fd { fd, .. } => {
            let file = fs::metadata(format!("/proc/self/fd/{fd}")).ok();
            format!("{offer:?} {}", file.filter(|file| file.file_type().is_socket())?.ino())
        }
        Offer::Port { .. } => format!("{offer:?}"),
        Offer::Pmix(identity) => {
            let servers = PMIX_SERVERS.map(env::var_os);
            format!("{} {} {servers:?}", identity.namespace, identity.rank)
        }
    })
}
