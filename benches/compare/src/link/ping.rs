//! Measures the link while it is idle.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use super::host::Host;
use crate::Result;

const TRIPS: usize = 51;
const PATIENCE: Duration = Duration::from_secs(10);

/// The median time for a byte to go there and back over TCP.
pub fn round_trip([near, far]: &[Host; 2]) -> Result<Duration> {
    let listener = far.within(|| Ok(TcpListener::bind((far.address, 0))?))?;
    let client =
        near.within(|| Ok(TcpStream::connect_timeout(&listener.local_addr()?, PATIENCE)?))?;
    let (server, _) = listener.accept()?;
    for end in [&client, &server] {
        end.set_nodelay(true)?;
        end.set_read_timeout(Some(PATIENCE))?;
    }
    let mut times = Vec::new();
    for _ in 0..TRIPS {
        let start = Instant::now();
        for (mut from, mut to) in [(&client, &server), (&server, &client)] {
            from.write_all(&[0])?;
            to.read_exact(&mut [0])?;
        }
        times.push(start.elapsed());
    }
    times.sort();
    Ok(times[TRIPS / 2])
}
