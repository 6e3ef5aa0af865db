//! What two endpoints say to each other before they trust a connection. Every record has the same size.
//!
//! The listener sends a random *challenge*. The client answers with a *hello*, and the listener with a
//! *welcome*; each is signed with the address's secret, which is never sent, and covers what came
//! before it. The listener may send a *refusal* in place of either of its two.

use bytemuck::{Pod, Zeroable};

use rma_core::error::{Result, system};
use rma_core::handshake::{Proof, Unreadable, check_start};
use rma_core::lane::MOST_RANKS;
use rma_core::transport::Terms;
use rma_core::{PROTOCOL_VERSION, Rank};
use rma_fork::CloseOnFork;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags};

use super::offer::Offer;

const MAGIC: [u8; 8] = *b"rma-conn";
const CHALLENGE: u32 = 1;
const HELLO: u32 = 2;
const WELCOME: u32 = 3;
const REFUSAL: u32 = 4;
const SIZE: usize = size_of::<Record>();
const _: () = assert!(SIZE == 616 && std::mem::offset_of!(Record, version) == MAGIC.len());

pub(super) const MALFORMED: &str =
    "the handshake is malformed, so it is no endpoint of this library";

/// The magic and the version keep their places in every version.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Record {
    magic: [u8; 8],
    version: u32,
    kind: u32,
    nonce: [u8; 32],
    /// What the sender's tokens carry.
    pub(super) incarnation: u64,
    /// The rank that the sender has given to the receiver.
    rank: Rank,
    /// In a refusal, that its cause is a limit.
    is_limit: u32,
    pub(super) offer: Offer,
    /// The cause of a refusal, padded with zeros.
    text: [u8; 512],
    proof: [u8; 32],
}

/// Why a connection is turned down.
pub(super) struct Refusal {
    pub(super) why: String,
    pub(super) is_limit: bool,
}

impl<S: Into<String>> From<S> for Refusal {
    fn from(why: S) -> Self {
        Self { why: why.into(), is_limit: false }
    }
}

type Checked<T = ()> = std::result::Result<T, Refusal>;

impl Record {
    fn new(kind: u32) -> Self {
        Self { magic: MAGIC, version: PROTOCOL_VERSION, kind, ..Self::zeroed() }
    }

    fn random(kind: u32) -> Result<Self> {
        let mut this = Self::new(kind);
        getrandom::fill(&mut this.nonce).map_err(|error| system("get random bytes", error))?;
        Ok(this)
    }

    pub(super) fn challenge() -> Result<Self> {
        Self::random(CHALLENGE)
    }

    pub(super) fn hello(
        challenge: &Self,
        secret: u128,
        rank: Rank,
        incarnation: u64,
        offer: Offer,
    ) -> Result<Self> {
        Ok(Self { rank, incarnation, offer, ..Self::random(HELLO)? }.signed(secret, challenge))
    }

    pub(super) fn welcome(
        hello: &Self,
        secret: u128,
        rank: Rank,
        incarnation: u64,
        offer: Offer,
    ) -> Self {
        Self { rank, incarnation, offer, ..Self::new(WELCOME) }.signed(secret, hello)
    }

    pub(super) fn refusal(Refusal { why, is_limit }: &Refusal) -> Self {
        let mut this = Self { is_limit: (*is_limit).into(), ..Self::new(REFUSAL) };
        this.text.iter_mut().zip(why.bytes()).for_each(|(place, byte)| *place = byte);
        this
    }

    fn mac(&self, secret: u128, earlier: &Self) -> Proof {
        let ours = &bytemuck::bytes_of(self)[..std::mem::offset_of!(Self, proof)];
        Proof::new(&secret.to_le_bytes(), &[bytemuck::bytes_of(earlier), ours])
    }

    fn signed(self, secret: u128, earlier: &Self) -> Self {
        Self { proof: self.mac(secret, earlier).into_bytes(), ..self }
    }

    fn expect(&self, kind: u32) -> Checked {
        if self.kind == REFUSAL {
            // Whoever sent it has proved nothing, and the text may end up on a terminal.
            let why = String::from_utf8_lossy(&self.text).replace(char::is_control, "");
            return Err(Refusal { why, is_limit: self.is_limit != 0 });
        }
        if self.kind == kind { Ok(()) } else { Err(MALFORMED.into()) }
    }

    pub(super) fn check_challenge(&self) -> Checked {
        self.expect(CHALLENGE)
    }

    /// Checks a hello against its challenge, or a welcome against its hello.
    pub(super) fn check_answer(&self, secret: u128, earlier: &Self) -> Checked {
        self.expect(earlier.kind + 1)?;
        if !self.mac(secret, earlier).matches(&self.proof) {
            return Err(
                "the secret is wrong; a listener has a new one each time that it starts".into()
            );
        }
        if (1..MOST_RANKS).contains(&self.rank) { Ok(()) } else { Err(MALFORMED.into()) }
    }

    /// What the side that has received this, and has given its sender the rank `peer`, has agreed to.
    pub(super) fn terms(&self, peer: Rank, secret: u128, hello: &Self, ours: Offer) -> Terms {
        Terms {
            peer,
            alias: self.rank,
            secret: Proof::new(&secret.to_le_bytes(), &[bytemuck::bytes_of(hello)]).into_bytes(),
            is_encrypted: ours.is_encrypted_with(self.offer),
            their_timeout: self.offer.timeout(),
        }
    }
}

/// A non-blocking socket that carries records.
pub(super) struct Line {
    pub(super) socket: CloseOnFork,
    /// The next record, of which `len` bytes have come.
    record: Box<Record>,
    len: usize,
}

impl Line {
    pub(super) fn new(socket: CloseOnFork) -> Self {
        Self { socket, record: Box::new(Record::zeroed()), len: 0 }
    }

    /// The buffer has room for the few that there are. If the connection has failed, a receive says so.
    pub(super) fn send(&self, record: &Record) {
        let _ = rustix::net::send(&self.socket, bytemuck::bytes_of(record), SendFlags::NOSIGNAL);
    }

    /// The next record, if all of it has come. A bad start is an error at once.
    pub(super) fn receive(&mut self) -> Checked<Option<Record>> {
        let bytes = bytemuck::bytes_of_mut(&mut *self.record);
        match rustix::net::recv(&self.socket, &mut bytes[self.len..], RecvFlags::empty()) {
            Ok((0, _)) => return Err("it hung up during the handshake".into()),
            Ok((len, _)) => self.len += len,
            Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
            Err(error) => return Err(format!("the handshake failed: {error}").into()),
        }
        check_start(&bytes[..self.len], MAGIC).map_err(explain)?;
        self.len %= SIZE;
        Ok((self.len == 0).then_some(*self.record))
    }
}

fn explain(unreadable: Unreadable) -> Refusal {
    let Unreadable::Version(other) = unreadable else { return MALFORMED.into() };
    let remedy = "build both sides with the same release";
    format!("the protocol versions differ ({other} and {PROTOCOL_VERSION}); {remedy}").into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hello_holds_for_one_secret_one_challenge_and_one_content() {
        let [challenge, other] = [(); 2].map(|()| Record::challenge().unwrap());
        let hello = Record::hello(&challenge, 7, 1, 2, Offer::zeroed()).unwrap();
        assert!(hello.check_answer(7, &challenge).is_ok());
        assert!(
            hello.check_answer(8, &challenge).is_err() && hello.check_answer(7, &other).is_err()
        );
        for index in 0..SIZE {
            let mut changed = hello;
            bytemuck::bytes_of_mut(&mut changed)[index] ^= 1;
            assert!(changed.check_answer(7, &challenge).is_err(), "byte {index}");
        }
    }

    #[test]
    fn both_sides_arrive_at_one_secret_that_neither_has_sent() {
        let hello = Record::hello(&Record::challenge().unwrap(), 7, 1, 0, Offer::zeroed()).unwrap();
        let welcome = Record::welcome(&hello, 7, 2, 0, Offer::zeroed());
        assert!(welcome.check_answer(7, &hello).is_ok() && hello.check_answer(7, &hello).is_err());
        let (ours, theirs) =
            (welcome.terms(1, 7, &hello, hello.offer), hello.terms(2, 7, &hello, welcome.offer));
        assert_eq!((ours.alias, theirs.alias, ours.secret), (2, 1, theirs.secret));
        assert!(ours.secret != hello.proof && ours.secret != welcome.proof);
    }
}
