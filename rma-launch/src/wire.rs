//! The packets between a rank and its launcher: a tag byte, then little-endian fields.
//!
//! A rank inherits a *door*, on which it sends [`Request::Join`] once. The answer brings two
//! sockets that no wrapper script or earlier child shares, so they close when the rank dies:
//!
//! - *calls* carries one [`Request`] at a time and its [`Reply`];
//! - the *lifeline* carries [`Gone`] to the rank, and a single [`Leave`] from it.

use crate::Leave;

/// Changes whenever a packet or the ticket does.
pub const VERSION: u32 = 1;
pub const MAX_KEY: usize = 1024;
pub const MAX_VALUE: usize = 64 * 1024;
pub const MAX_PACKET: usize = 3 + MAX_KEY + MAX_VALUE;

#[derive(Debug, PartialEq)]
pub enum Request<'a> {
    Join,
    Put { key: &'a [u8], value: &'a [u8] },
    Get { key: &'a [u8] },
    Barrier,
}

#[derive(Debug, PartialEq)]
pub enum Reply {
    Done,
    Value(Vec<u8>),
    Missing,
    Broken { rank: u32 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gone {
    pub rank: u32,
    pub is_orderly: bool,
}

impl<'a> Request<'a> {
    /// The key is at most [`MAX_KEY`] bytes long.
    pub fn encode(&self) -> Vec<u8> {
        match *self {
            Self::Join => vec![b'J'],
            Self::Put { key, value } => {
                [b"P", &(key.len() as u16).to_le_bytes()[..], key, value].concat()
            }
            Self::Get { key } => [b"G", key].concat(),
            Self::Barrier => vec![b'B'],
        }
    }

    pub fn decode(packet: &'a [u8]) -> Option<Self> {
        match packet {
            [b'J'] => Some(Self::Join),
            [b'P', low, high, rest @ ..] => {
                let (key, value) =
                    rest.split_at_checked(u16::from_le_bytes([*low, *high]).into())?;
                (key.len() <= MAX_KEY && value.len() <= MAX_VALUE)
                    .then_some(Self::Put { key, value })
            }
            [b'G', key @ ..] if key.len() <= MAX_KEY => Some(Self::Get { key }),
            [b'B'] => Some(Self::Barrier),
            _ => None,
        }
    }
}

impl Reply {
    pub fn encode(&self) -> Vec<u8> {
        match self {
            Self::Done => vec![b'D'],
            Self::Value(value) => [b"V", &value[..]].concat(),
            Self::Missing => vec![b'M'],
            Self::Broken { rank } => [b"X", &rank.to_le_bytes()[..]].concat(),
        }
    }

    pub fn decode(packet: &[u8]) -> Option<Self> {
        match packet {
            [b'D'] => Some(Self::Done),
            [b'V', value @ ..] if value.len() <= MAX_VALUE => Some(Self::Value(value.to_vec())),
            [b'M'] => Some(Self::Missing),
            [b'X', rank @ ..] => {
                Some(Self::Broken { rank: u32::from_le_bytes(rank.try_into().ok()?) })
            }
            _ => None,
        }
    }
}

impl Gone {
    pub fn encode(self) -> Vec<u8> {
        [b"N", &self.rank.to_le_bytes()[..], &[self.is_orderly.into()]].concat()
    }

    pub fn decode(packet: &[u8]) -> Option<Self> {
        let (rank, &[orderly]) = packet.strip_prefix(b"N")?.split_first_chunk()? else {
            return None;
        };
        Some(Self { rank: u32::from_le_bytes(*rank), is_orderly: orderly != 0 })
    }
}

impl Leave {
    pub(crate) fn encode(self) -> Vec<u8> {
        match self {
            Self::Closed => vec![b'C'],
            Self::Early { is_orderly } => vec![b'E', is_orderly.into()],
        }
    }

    pub(crate) fn decode(packet: &[u8]) -> Option<Self> {
        match packet {
            [b'C'] => Some(Self::Closed),
            &[b'E', orderly] => Some(Self::Early { is_orderly: orderly != 0 }),
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn packets_of_the_wrong_length_are_refused() {
        for packet in [&b""[..], b"J!", b"P", b"P\x01", b"P\x02\x00k", b"B!", b"?"] {
            assert_eq!(Request::decode(packet), None, "{packet:?}");
        }
        let value = &[0; MAX_VALUE + 1];
        assert_eq!(Request::decode(&Request::Put { key: b"k", value }.encode()), None);
        assert_eq!(Reply::decode(b"X\0\0\0"), None);
        assert_eq!(Leave::decode(b"E"), None);

        let gone = Gone { rank: 7, is_orderly: true };
        let packet = gone.encode();
        assert_eq!(Gone::decode(&packet), Some(gone));
        assert!((0..packet.len()).all(|len| Gone::decode(&packet[..len]).is_none()));
    }
}
