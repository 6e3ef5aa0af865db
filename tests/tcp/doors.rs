//! Anything may arrive at the port of a rank.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use futures::executor::block_on;
use rma_async::World;
use rma_core::PROTOCOL_VERSION;

use crate::support::processes::alone;
use crate::support::{other, pair, procfs};

/// The cause in the refusal that comes before the rank hangs up, if there is one.
fn refusal(mut stream: TcpStream) -> Option<u8> {
    let mut said = Vec::new();
    _ = stream.read_to_end(&mut said);
    said.get(24).copied()
}

#[test]
fn strangers_are_refused_or_timed_out_and_the_job_goes_on() {
    alone(|| {
        let worlds = pair(World::builder().peer_timeout(Duration::from_secs(2)));
        let port = procfs::tcp_sockets().iter().find(|it| it.is_listening).unwrap().port;
        let knock = || TcpStream::connect(("127.0.0.1", port)).unwrap();
        let silent: Vec<_> = (0..300).map(|_| knock()).collect();
        let unsigned =
            [&b"rma-tcp\0"[..], &PROTOCOL_VERSION.to_le_bytes(), &[1, 0, 0, 0], &[0; 80]].concat();
        for (bytes, cause) in
            [(&b"GET / HTTP/1.1\r\n"[..], 0), (b"rma-tcp\0\x63\0\0\0", 1), (&unsigned, 2)]
        {
            let mut stream = knock();
            stream.write_all(bytes).unwrap();
            assert_eq!(refusal(stream), Some(cause));
        }
        for world in &worlds {
            block_on(other(world).alloc::<u8>(1)).unwrap();
        }
        silent.into_iter().for_each(|stream| assert_eq!(refusal(stream), None));
    });
}
