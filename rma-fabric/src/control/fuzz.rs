//! Reads any bytes as a record of a control connection, and as the changes to a signed one.

use rma_net::socket::Record as _;

use super::{Greeting, Record};
use crate::ofi::MAX_NAME;

const SECRET: [u8; 32] = [7; 32];

/// Panics if a decoder is wrong about `input`, or takes a greeting that nobody has signed.
pub fn fuzz(input: &[u8]) {
    let signed = Greeting::new(1, "tcp", [0; 3], [0; MAX_NAME]).signed([1, 0], 5, &SECRET, None);
    let mut changed = Record::Hello(signed.clone()).encode();
    changed.iter_mut().zip(input).for_each(|(byte, by)| *byte ^= by);
    for record in [input, &changed].into_iter().filter_map(|bytes| Record::decode(bytes).ok()?) {
        assert_eq!(Record::decode(&record.encode()), Ok(Some(record.clone())));
        if let Record::Hello(greeting) | Record::Welcome(greeting) | Record::Rail(greeting) = record
        {
            let _ = (greeting.provider(), greeting.door());
            assert_eq!(greeting.is_signed(&SECRET, None), greeting == signed);
        }
    }
}

#[test]
fn a_change_to_any_byte_of_a_greeting_is_noticed() {
    (0..=super::record::SIZE).for_each(|at| fuzz(&[vec![0; at], vec![3]].concat()));
}
