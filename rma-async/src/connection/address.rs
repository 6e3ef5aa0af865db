//! [`Address`].

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use rma_core::error::{Error, Result, invalid};
use rma_os::typed;
use rustix::net::SocketAddrUnix;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use sha2::{Digest, Sha256};

use crate::bootstrap::HostId;
use crate::settings::{Place, Settings};

const SCHEME: &str = "rma://";
const SECRET_DIGITS: usize = 32;
/// What an address may have besides letters and digits.
const PUNCTUATION: &str = "-._:/[]%";

/// Where a [`Listener`](crate::Listener) is, and the secret that lets a client in.
///
/// As text it is `rma://HOST:PORT/SECRET`. `Display`, `FromStr` and serde use that form, so **treat it
/// as a password**. `Debug`, errors and logs leave the secret out.
///
/// ```
/// let text = "rma://node7:4000/0123456789abcdef0123456789abcdef";
/// let address: rma_async::Address = text.parse()?;
/// assert_eq!(address.to_string(), text);
/// assert_eq!(format!("{address:?}"), "Address(node7:4000)");
/// # Ok::<(), rma_async::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Address {
    pub(crate) place: Place,
    pub(super) secret: u128,
}

impl Address {
    /// An error says what is wrong with `text`. That may hold a secret, so no error repeats it.
    pub(super) fn parse(text: &str) -> std::result::Result<Self, String> {
        let text = typed::trim(text).to_ascii_lowercase();
        if text.is_empty() {
            return Err("is empty".into());
        }
        let Some(rest) = text.strip_prefix(SCHEME) else {
            let stray = stray(&text, PUNCTUATION);
            return Err(format!("starts otherwise{stray}; use the one that the listener gives"));
        };
        let (place, secret) = rest
            .split_once('/')
            .filter(|(_, secret)| !secret.is_empty())
            .ok_or_else(|| format!("has no secret{}", stray(rest, PUNCTUATION)))?;
        let place = Place::parse(place)
            .ok_or_else(|| format!("has no valid HOST:PORT{}", stray(place, PUNCTUATION)))?;
        let is_whole =
            secret.len() == SECRET_DIGITS && secret.bytes().all(|byte| byte.is_ascii_hexdigit());
        let secret =
            u128::from_str_radix(secret, 16).ok().filter(|_| is_whole).ok_or_else(|| {
                format!("has a secret that is not 32 hexadecimal digits{}", stray(secret, ""))
            })?;
        Ok(Self { place, secret })
    }

    /// The host's name or IP address, with brackets around one of IPv6.
    pub fn host(&self) -> &str {
        &self.place.host
    }

    /// The TCP port.
    pub fn port(&self) -> u16 {
        self.place.port
    }

    /// Where the listener also is, for clients that can share its memory. Those of another host or
    /// user arrive at another name. The whole host sees it, and learns nothing from it.
    pub(super) fn local_name(&self, bound: IpAddr, settings: &Settings) -> SocketAddrUnix {
        let bound = Some(bound.to_canonical()).filter(|ip| !ip.is_unspecified());
        let digest = Sha256::new()
            .chain_update(self.secret.to_le_bytes())
            .chain_update(self.place.port.to_le_bytes())
            .chain_update(bytemuck::bytes_of(&HostId::ours(settings)))
            .chain_update(format!("{bound:?}"))
            .finalize();
        SocketAddrUnix::new_abstract_name(format!("rma-service-{digest:x}").as_bytes())
            .expect("the name is short")
    }
}

impl FromStr for Address {
    type Err = Error;

    /// Case does not matter, nor do spaces, quotes and invisible characters around it.
    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).map_err(|why| {
            invalid(format!("an address is {SCHEME}HOST:PORT/SECRET, but this one {why}"))
        })
    }
}

/// Names the first character of `part` that is not a letter, a digit or `allowed`. No secret has one.
fn stray(part: &str, allowed: &str) -> String {
    match part.chars().find(|&c| !c.is_ascii_alphanumeric() && !allowed.contains(c)) {
        Some(c @ ('\n' | '\r')) => format!(" (it has the line end {c:?})"),
        Some(c) if typed::is_unseen(c) => format!(" (it has the invisible character {c:?})"),
        Some(c) if c.is_ascii() => format!(" (it has a stray {c:?})"),
        Some(c) => format!(" (it has a stray {c:?}, which is {})", c.escape_unicode()),
        None => String::new(),
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{SCHEME}{}/{:0SECRET_DIGITS$x}", self.place, self.secret)
    }
}

impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address({})", self.place)
    }
}

impl Serialize for Address {
    fn serialize<S: Serializer>(&self, serializer: S) -> std::result::Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Address {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> std::result::Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECRET: &str = "00112233445566778899aabbccddeeff";

    #[test]
    fn an_address_is_read_as_people_paste_it() {
        for place in ["node-7.cluster:4000", "127.0.0.1:1", "[::1]:65535"] {
            let text = format!("rma://{place}/{SECRET}");
            let address: Address = format!(" {}\r\n", text.to_uppercase()).parse().unwrap();
            assert_eq!(
                (address.to_string(), format!("{address:?}")),
                (text, format!("Address({place})"))
            );
        }
    }

    #[test]
    fn marks_and_quotes_around_an_address_do_not_matter() {
        let text = format!("rma://node:1/{SECRET}");
        for form in ["\u{feff}_\r\n", "\"_\"\n", "'_'", "“_”", "`_`", "\u{a0}_\u{200b}"] {
            assert_eq!(form.replace('_', &text).parse::<Address>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_stray_character_is_named_wherever_it_is() {
        let text = format!("rma://node:10/{SECRET}");
        for (stray, shown) in [
            ("\u{200b}", r"invisible character '\u{200b}'"),
            ("\u{a0}", r"'\u{a0}'"),
            ("\r\n", r"line end '\r'"),
            ("\"", "stray '\"'"),
            ("\u{2013}", r"\u{2013}"),
        ] {
            for at in 1..text.len() {
                let text = format!("{}{stray}{}", &text[..at], &text[at..]);
                let error = text.parse::<Address>().unwrap_err().to_string();
                assert!(error.contains(shown), "{text:?}: {error}");
                assert!(!error.contains("0011") && !error.contains("eeff"), "{error}");
            }
        }
    }

    #[test]
    fn a_malformed_address_is_refused_with_the_cause_and_without_its_secret() {
        for (text, cause) in [
            ("\u{feff}\r\n".into(), "is empty"),
            (format!("node:1/{SECRET}"), "starts otherwise"),
            (format!("ADDRESS=rma://node:1/{SECRET}"), "stray '='"),
            (format!("\"rma://node:1/{SECRET}"), "stray '\"'"),
            (format!("rma://node:1/{SECRET}/"), "stray '/'"),
            (format!("rma://node:1/{SECRET}\n").repeat(2), "line end"),
            (format!("rma://{SECRET}"), "no secret"),
            (format!("rma://node/{SECRET}"), "HOST:PORT"),
            (format!("rma://node:65536/{SECRET}"), "HOST:PORT"),
            (format!("rma://::1:80/{SECRET}"), "HOST:PORT"),
            (format!("rma://node:1/{SECRET}0"), "32 hexadecimal"),
            (format!("rma://node:1/+{}", &SECRET[1..]), "32 hexadecimal"),
        ] {
            let error = text.parse::<Address>().unwrap_err().to_string();
            assert!(error.contains(cause) && !error.contains("112233"), "{error}");
        }
    }
}
