//! A host and a port, as people write them.

use std::fmt;
use std::net::{SocketAddr, ToSocketAddrs};

use rma_os::parse::Parsed;

/// A `HOST:PORT` that is well formed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Place {
    pub(crate) host: String,
    pub(crate) port: u16,
}

impl Place {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let (host, port) = text.rsplit_once(':')?;
        let is_name = |host: &str| {
            !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c))
        };
        let is_well_formed = is_name(host) || text.parse::<SocketAddr>().is_ok();
        Some(Self { host: host.to_ascii_lowercase(), port: port.parse().ok()? })
            .filter(|_| is_well_formed)
    }

    /// Reads `HOST:PORT`, or a `HOST` alone, which gets port 0.
    pub(super) fn parse_advertised(text: &str) -> Parsed<Self> {
        let ip = text.parse().ok().map(|ip| SocketAddr::new(ip, 0).into());
        let place = ip.or_else(|| Self::parse(text)).or_else(|| Self::parse(&format!("{text}:0")));
        place.ok_or_else(|| "HOST or HOST:PORT, such as gateway.example.org:7000".into())
    }

    /// This may ask a name server, and so blocks.
    pub(crate) fn resolve(&self) -> std::io::Result<Vec<SocketAddr>> {
        Ok(self.to_string().to_socket_addrs()?.collect())
    }
}

impl From<SocketAddr> for Place {
    fn from(address: SocketAddr) -> Self {
        Self::parse(&address.to_string()).expect("it is well formed")
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_advertised_place_may_leave_out_its_port() {
        let texts =
            ["Gate.example:80", "gate", "10.0.0.1", "2001:db8::1", "[2001:db8::1]", "[::1]:80"];
        assert_eq!(
            texts.map(|text| Place::parse_advertised(text).unwrap().to_string()),
            [
                "gate.example:80",
                "gate:0",
                "10.0.0.1:0",
                "[2001:db8::1]:0",
                "[2001:db8::1]:0",
                "[::1]:80"
            ]
        );
        assert!(
            ["gate:", "gate:65536", ":80", "a b"]
                .iter()
                .all(|text| Place::parse_advertised(text).is_err())
        );
    }
}
