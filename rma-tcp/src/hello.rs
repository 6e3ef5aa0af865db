//! What two ranks of a job say before they trust a connection. Every record has the same size.
//!
//! The dialler sends a *hello*, and the other rank a *welcome* that covers it. Each is signed with the job's
//! secret, which is never sent. A hello names both ranks and a pair connects once, so it cannot be used again.

use std::time::Duration;

use rma_core::handshake::{Proof, Refusal, Unreadable, check_start};
use rma_core::transport::Terms;
use rma_core::{PROTOCOL_VERSION, Rank, lane};
use rma_net::Membership;
use rma_net::socket::Record;
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

const MAGIC: [u8; 8] = *b"rma-tcp\0";
const HELLO: u32 = 1;
const WELCOME: u32 = 2;
const REFUSAL: u32 = 3;
const _: () =
    assert!(Greeting::SIZE == 96 && std::mem::offset_of!(Greeting, version) == MAGIC.len());

/// The magic and the version keep their places in every version.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub(crate) struct Greeting {
    magic: [u8; 8],
    version: u32,
    kind: u32,
    pub(crate) from: Rank,
    to: Rank,
    /// Whether the sender wants encryption. In a refusal, its cause.
    flag: u32,
    /// The sender's peer timeout.
    milliseconds: u32,
    nonce: [u8; 32],
    proof: [u8; 32],
}

impl Greeting {
    fn new(kind: u32) -> Self {
        Self { magic: MAGIC, version: PROTOCOL_VERSION, kind, ..Self::new_zeroed() }
    }

    /// Our hello to rank `to`, or else our welcome for its `hello`.
    pub(crate) fn signed(
        ours: &Membership,
        to: Rank,
        encrypts: bool,
        hello: Option<&Self>,
    ) -> std::io::Result<Self> {
        let mut this = Self::new(if hello.is_some() { WELCOME } else { HELLO });
        (this.from, this.to, this.flag) = (ours.rank, to, encrypts.into());
        this.milliseconds = ours.timeout.as_millis() as u32;
        getrandom::fill(&mut this.nonce)?;
        Ok(Self { proof: this.signer(ours, hello).into_bytes(), ..this })
    }

    fn signer(&self, ours: &Membership, hello: Option<&Self>) -> Proof {
        let signed = &self.as_bytes()[..std::mem::offset_of!(Self, proof)];
        Proof::new(&ours.secret, &[signed, hello.map_or(&[], Self::as_bytes)])
    }

    /// Accepts the hello of another rank, or of a further rail. For that, `ours` has the secret of the first.
    pub(crate) fn check_hello(self, ours: &Membership) -> Result<Self, Refusal> {
        if self.kind != HELLO {
            return Err(Refusal::Garbage);
        }
        self.signer(ours, None).matches(&self.proof).then_some(()).ok_or(Refusal::Secret)?;
        if !lane::is_remote_lane(self.from) {
            ours.check_hello(self.from, self.to)?;
        }
        Ok(self)
    }

    /// Accepts the welcome for our `hello`. The error has the cause if this is a refusal.
    pub(crate) fn check_welcome(
        &self,
        ours: &Membership,
        hello: &Self,
    ) -> Result<(), Option<Refusal>> {
        match self.kind {
            WELCOME if self.signer(ours, Some(hello)).matches(&self.proof) => Ok(()),
            REFUSAL => Err(Some(Refusal::from_wire(self.flag.into()))),
            _ => Err(None),
        }
    }

    /// The connection is encrypted if either side wants that.
    pub(crate) fn terms(
        ours: &Membership,
        hello: &Self,
        welcome: &Self,
        is_dialler: bool,
    ) -> Terms {
        let theirs = if is_dialler { welcome } else { hello };
        Terms {
            peer: theirs.from,
            alias: ours.rank,
            secret: Proof::new(&ours.secret, &[b"rma-link", hello.as_bytes(), welcome.as_bytes()])
                .into_bytes(),
            is_encrypted: hello.flag | welcome.flag != 0,
            their_timeout: Duration::from_millis(theirs.milliseconds.into()),
        }
    }
}

impl Record for Greeting {
    const SIZE: usize = size_of::<Self>();

    fn encode(&self) -> impl AsRef<[u8]> {
        self.as_bytes()
    }

    fn decode(bytes: &[u8]) -> Result<Option<Self>, Unreadable> {
        check_start(bytes, MAGIC).map(|()| Self::read_from_bytes(bytes).ok())
    }

    fn refusal(why: Refusal) -> Self {
        Self { flag: why as u32, ..Self::new(REFUSAL) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn member(rank: Rank, secret: u8) -> Membership {
        Membership {
            secret: [secret; 32],
            rank,
            size: 3,
            timeout: Duration::from_secs(2 + u64::from(rank)),
        }
    }

    #[test]
    fn a_hello_holds_for_one_secret_one_rank_and_one_content() {
        let hello = Greeting::signed(&member(0, 7), 1, false, None).unwrap();
        assert!(hello.check_hello(&member(1, 7)).is_ok());
        assert_eq!(hello.check_hello(&member(1, 8)).err(), Some(Refusal::Secret));
        assert_eq!(hello.check_hello(&member(2, 7)).err(), Some(Refusal::Unwelcome));
        for index in 0..Greeting::SIZE {
            let mut changed = hello;
            changed.as_mut_bytes()[index] ^= 1;
            assert!(changed.check_hello(&member(1, 7)).is_err(), "byte {index}");
        }
    }

    #[test]
    fn a_welcome_answers_one_hello_and_either_side_can_ask_for_encryption() {
        let (dialler, other) = (member(0, 7), member(1, 7));
        for (first, second) in [(false, false), (true, false), (false, true)] {
            let [hello, earlier] =
                [(); 2].map(|()| Greeting::signed(&dialler, 1, first, None).unwrap());
            let welcome = Greeting::signed(&other, 0, second, Some(&hello)).unwrap();
            assert_eq!(welcome.check_welcome(&dialler, &hello), Ok(()));
            assert_eq!(welcome.check_welcome(&dialler, &earlier), Err(None));
            let [ours, theirs] =
                [&dialler, &other].map(|it| Greeting::terms(it, &hello, &welcome, it.rank == 0));
            assert_eq!((ours.peer, theirs.peer, ours.secret), (1, 0, theirs.secret));
            assert_eq!([ours.is_encrypted, theirs.is_encrypted], [first || second; 2]);
            assert_eq!(
                (ours.their_timeout, theirs.their_timeout),
                (other.timeout, dialler.timeout)
            );
        }
    }
}
