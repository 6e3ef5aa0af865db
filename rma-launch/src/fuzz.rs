//! Reads any bytes as each packet and as a ticket. What is read is written and read again as itself.

use crate::Leave;
use crate::ticket::Ticket;
use crate::wire::{Gone, Reply, Request};

/// Panics if a decoder is wrong about `input`.
pub fn fuzz(input: &[u8]) {
    Request::decode(input).inspect(|request| assert_eq!(request.encode(), input));
    Reply::decode(input).inspect(|reply| assert_eq!(reply.encode(), input));
    Gone::decode(input).inspect(|&gone| assert_eq!(Gone::decode(&gone.encode()), Some(gone)));
    Leave::decode(input).inspect(|leave| assert_eq!(leave.encode()[0], input[0]));
    if let Ok(ticket) = Ticket::parse(&String::from_utf8_lossy(input)) {
        assert!(ticket.rank < ticket.size);
        assert_eq!(Ticket::parse(&ticket.to_string()).ok(), Some(ticket));
    }
}

#[test]
fn every_start_of_a_packet_or_ticket_is_read_or_refused() {
    for whole in [&b"P\x02\0abcd"[..], b"X\0\0\0\0\0", b"N\x01\0\0\0\x07", b"E\x01", b"1:3:4:0:22"]
    {
        (0..=whole.len()).for_each(|len| fuzz(&whole[..len]));
    }
}
