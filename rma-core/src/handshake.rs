//! What all handshakes share: how a record starts, how it is signed, and why a peer is refused.

use hmac::{Hmac, Mac};
use sha2::Sha256;

use crate::PROTOCOL_VERSION;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unreadable {
    Garbage,
    Version(u32),
}

/// In every protocol version, a record starts with its `magic` and the version. This checks as many of
/// those bytes as have arrived, so that a stranger is refused at once.
pub fn check_start(bytes: &[u8], magic: [u8; 8]) -> Result<(), Unreadable> {
    if bytes.iter().zip(magic).any(|(&byte, magic)| byte != magic) {
        return Err(Unreadable::Garbage);
    }
    let version = bytes.get(magic.len()..).and_then(<[u8]>::first_chunk);
    match version.map(|&bytes| u32::from_le_bytes(bytes)) {
        None | Some(PROTOCOL_VERSION) => Ok(()),
        Some(other) => Err(Unreadable::Version(other)),
    }
}

/// Proves that the sender of some bytes knows a secret.
pub struct Proof(Hmac<Sha256>);

impl Proof {
    pub fn new(secret: &[u8], parts: &[&[u8]]) -> Self {
        let signer = Hmac::new_from_slice(secret).expect("a key can have any length");
        Self(parts.iter().fold(signer, Mac::chain_update))
    }

    pub fn into_bytes(self) -> [u8; 32] {
        self.0.finalize().into_bytes().into()
    }

    /// Compares in constant time.
    pub fn matches(self, theirs: &[u8; 32]) -> bool {
        self.0.verify_slice(theirs).is_ok()
    }
}

/// Why a transport turns a peer down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    Garbage,
    Version,
    Secret,
    User,
    Unwelcome,
    Limit,
}

impl Refusal {
    pub const ALL: [Self; 6] =
        [Self::Garbage, Self::Version, Self::Secret, Self::User, Self::Unwelcome, Self::Limit];

    pub fn from_wire(value: u64) -> Self {
        Self::ALL.get(value as usize).copied().unwrap_or(Self::Garbage)
    }

    pub fn reason(self) -> &'static str {
        match self {
            Self::Garbage => "the handshake is malformed",
            Self::Version => "the protocol versions differ",
            Self::Secret => "the secret is wrong, or that of another job",
            Self::User => "the processes belong to different users",
            Self::Unwelcome => "the rank is not in the job, or has been connected before",
            Self::Limit => "it is out of files or address space; raise `ulimit -n` or `ulimit -v`",
        }
    }
}
