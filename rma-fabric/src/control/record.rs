//! What is said on a control connection. Every record has the same size.
//!
//! The dialler says `Hello` and the other side `Welcome`. Each is signed with the job's secret,
//! which is never sent. A hello names both ranks and a pair connects once, so it cannot be used
//! again; a welcome also signs the random token of the hello that it answers.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use rma_core::handshake::{Proof, Refusal, Unreadable, check_start};
use rma_core::{PROTOCOL_VERSION, Rank};
use rma_net::{Membership, socket};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::ofi::MAX_NAME;

const MAGIC: [u8; 8] = *b"rma-ctrl";
pub(super) const SIZE: usize = size_of::<Layout>();
const _: () = assert!(SIZE == 440 && std::mem::offset_of!(Layout, version) == MAGIC.len());

/// The magic and the version keep their places in every version.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
struct Layout {
    magic: [u8; 8],
    version: u32,
    kind: u32,
    value: u64,
    transfers: u64,
    greeting: Greeting,
}

#[derive(Clone, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Greeting {
    pub(crate) from: Rank,
    pub(crate) to: Rank,
    /// Random. Messages to the sender must bear it.
    pub(crate) token: u64,
    pub(crate) protocol: [u32; 3],
    provider: [u8; 68],
    pub(crate) name: [u8; MAX_NAME],
    /// Where the sender listens, for our lanes to dial.
    ip: [u8; 16],
    port: u64,
    proof: [u8; 32],
}

/// What the sender has done on the link so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    /// The messages that it has given to the fabric.
    pub(crate) sent: u64,
    /// Its reads and writes that have succeeded, of which their target sees nothing.
    pub(crate) transfers: u64,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Record {
    Hello(Box<Greeting>),
    Welcome(Box<Greeting>),
    /// The sender's endpoint on its next further rail. It signs the receiver's token, as a welcome does.
    Rail(Box<Greeting>),
    Refuse(Refusal),
    Ping(Counts),
    Pong(Counts),
    Bye(Counts),
}

impl Record {
    /// The greeting, if this is the hello of another member.
    pub(crate) fn into_hello(self, membership: &Membership) -> Result<Box<Greeting>, Refusal> {
        let Self::Hello(hello) = self else { return Err(Refusal::Garbage) };
        hello.is_signed(&membership.secret, None).then_some(()).ok_or(Refusal::Secret)?;
        membership.check_hello(hello.from, hello.to).map(|()| hello)
    }

    pub(crate) fn encode(&self) -> [u8; SIZE] {
        let (kind, value, transfers, greeting) = match self {
            Self::Hello(greeting) => (1, 0, 0, Some(greeting)),
            Self::Welcome(greeting) => (2, 0, 0, Some(greeting)),
            Self::Rail(greeting) => (7, 0, 0, Some(greeting)),
            Self::Refuse(refusal) => (3, *refusal as u64, 0, None),
            Self::Ping(counts) => (4, counts.sent, counts.transfers, None),
            Self::Pong(counts) => (5, counts.sent, counts.transfers, None),
            Self::Bye(counts) => (6, counts.sent, counts.transfers, None),
        };
        let greeting = greeting.map_or_else(Greeting::new_zeroed, |greeting| (**greeting).clone());
        zerocopy::transmute!(Layout {
            magic: MAGIC,
            version: PROTOCOL_VERSION,
            kind,
            value,
            transfers,
            greeting
        })
    }
}

impl socket::Record for Record {
    const SIZE: usize = SIZE;

    fn encode(&self) -> impl AsRef<[u8]> {
        self.encode()
    }

    fn refusal(why: Refusal) -> Self {
        Self::Refuse(why)
    }

    fn decode(bytes: &[u8]) -> Result<Option<Self>, Unreadable> {
        check_start(bytes, MAGIC)?;
        let Ok(Layout { kind, value, transfers, greeting, .. }) = Layout::read_from_bytes(bytes)
        else {
            return Ok(None);
        };
        let counts = Counts { sent: value, transfers };
        Ok(Some(match kind {
            1 => Self::Hello(greeting.into()),
            2 => Self::Welcome(greeting.into()),
            3 => Self::Refuse(Refusal::from_wire(value)),
            4 => Self::Ping(counts),
            5 => Self::Pong(counts),
            6 => Self::Bye(counts),
            7 => Self::Rail(greeting.into()),
            _ => return Err(Unreadable::Garbage),
        }))
    }
}

impl Greeting {
    /// What `from` says to every peer.
    pub(crate) fn new(
        from: Rank,
        provider: &str,
        protocol: [u32; 3],
        name: [u8; MAX_NAME],
    ) -> Self {
        let mut this = Self { from, protocol, name, ..Self::new_zeroed() };
        this.provider.iter_mut().zip(provider.bytes()).for_each(|(place, byte)| *place = byte);
        this
    }

    pub(crate) fn with_door(self, door: SocketAddr) -> Self {
        let ip = match door.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port: door.port().into(), ..self }
    }

    pub(crate) fn door(&self) -> SocketAddr {
        SocketAddr::new(Ipv6Addr::from(self.ip).to_canonical(), self.port as u16)
    }

    pub(crate) fn provider(&self) -> String {
        String::from_utf8_lossy(&self.provider).trim_end_matches('\0').into()
    }

    /// `answers` is the token of the hello, if this is its welcome.
    fn signer(&self, secret: &[u8; 32], answers: Option<u64>) -> Proof {
        let question = [answers.is_some().into(), answers.unwrap_or(0)];
        Proof::new(
            secret,
            &[&self.as_bytes()[..std::mem::offset_of!(Self, proof)], question.as_bytes()],
        )
    }

    pub(crate) fn signed(
        &self,
        [from, to]: [Rank; 2],
        token: u64,
        secret: &[u8; 32],
        answers: Option<u64>,
    ) -> Box<Self> {
        let mut this = Box::new(Self { from, to, token, ..self.clone() });
        this.proof = this.signer(secret, answers).into_bytes();
        this
    }

    pub(crate) fn is_signed(&self, secret: &[u8; 32], answers: Option<u64>) -> bool {
        self.signer(secret, answers).matches(&self.proof)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use rma_net::socket::Record as _;

    use super::*;

    fn hello() -> Box<Greeting> {
        Greeting::new(1, "tcp", [1, 2, 3], [7; MAX_NAME]).signed([1, 2], 99, &[5; 32], None)
    }

    #[test]
    fn records_come_back_whole_and_not_before() {
        let counts = [Record::Ping, Record::Pong, Record::Bye]
            .map(|record| record(Counts { sent: u64::MAX, transfers: 2 }));
        let greetings = [Record::Hello(hello()), Record::Welcome(hello()), Record::Rail(hello())];
        for record in Refusal::ALL.map(Record::Refuse).into_iter().chain(counts).chain(greetings) {
            let bytes = record.encode();
            assert!((0..SIZE).all(|len| Record::decode(&bytes[..len]) == Ok(None)));
            assert_eq!(Record::decode(&bytes), Ok(Some(record)));
        }
    }

    #[test]
    fn a_proof_holds_for_one_secret_one_question_and_one_content() {
        assert!(hello().is_signed(&[5; 32], None));
        assert!(!hello().is_signed(&[6; 32], None) && !hello().is_signed(&[5; 32], Some(0)));
        for index in 0..size_of::<Greeting>() {
            let mut changed = hello();
            changed.as_mut_bytes()[index] ^= 1;
            assert!(!changed.is_signed(&[5; 32], None), "byte {index}");
        }
    }

    proptest! {
        #[test]
        fn any_change_to_the_magic_or_the_version_is_refused(index in 0..SIZE, change in 1u8..) {
            let mut bytes = Record::Ping(Counts::default()).encode();
            bytes[index] ^= change;
            let outcome = Record::decode(&bytes);
            prop_assert!(index >= 8 || outcome == Err(Unreadable::Garbage));
            prop_assert_eq!((8..12).contains(&index), matches!(outcome, Err(Unreadable::Version(_))));
        }
    }
}
