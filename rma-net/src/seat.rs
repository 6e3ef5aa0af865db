//! Numbers the processes of one host with no help from a launcher: each binds the first free one of a numbered
//! series of abstract socket names.

use rma_fork::CloseOnFork;
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};

/// A number that no other holder has in the same series, for as long as this lives.
pub struct Seat {
    pub number: u32,
    series: String,
    size: u32,
    socket: CloseOnFork,
}

impl Seat {
    /// `series` has at most 90 bytes. If all `size` seats are taken, the number is `size`.
    pub fn take(series: String, size: u32) -> Result<Self> {
        let (family, kind) = (AddressFamily::UNIX, SocketType::DGRAM);
        let socket = CloseOnFork::open(|| {
            rustix::net::socket_with(family, kind, SocketFlags::CLOEXEC, None)
        })?;
        let this = Self { number: size, series, size, socket };
        let mut binds = (this.first_free()..size)
            .map(|at| rustix::net::bind(&this.socket, &this.name(at)).map(|()| at));
        let number = binds.find(|bound| *bound != Err(Errno::ADDRINUSE)).unwrap_or(Ok(size))?;
        Ok(Self { number, ..this })
    }

    fn name(&self, number: u32) -> SocketAddrUnix {
        SocketAddrUnix::new_abstract_name(format!("{}-{number}", self.series).as_bytes())
            .expect("the name is short")
    }

    /// How many seats are taken, if none has been given up. Those come first, so this is a binary search.
    pub fn first_free(&self) -> u32 {
        let (mut low, mut high) = (0, self.size);
        while low < high {
            let middle = low.midpoint(high);
            match rustix::net::connect(&self.socket, &self.name(middle)) {
                Err(Errno::CONNREFUSED) => high = middle,
                // A socket that is connected to another refuses with `EPERM`.
                _ => low = middle + 1,
            }
        }
        low
    }
}
