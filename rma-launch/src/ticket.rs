//! The environment variable that tells a rank who it is and where its launcher is.

use std::fmt;

use crate::LaunchError;
use crate::wire::VERSION;

pub const VARIABLE: &str = "RMA_LAUNCHER";

/// Written as `version:fd:inode:rank:size`.
#[derive(Debug, PartialEq)]
pub struct Ticket {
    pub fd: i32,
    /// Tells the inherited socket from whatever else has the number `fd` in a descendant.
    pub inode: u64,
    pub rank: u32,
    pub size: u32,
}

impl Ticket {
    /// The variable's text, unless it is unset or empty.
    pub fn text() -> Option<String> {
        let value = std::env::var_os(VARIABLE).filter(|value| !value.is_empty())?;
        Some(value.to_string_lossy().into_owned())
    }

    pub fn parse(text: &str) -> Result<Self, LaunchError> {
        let bad = || LaunchError::BadVariable { value: text.to_owned() };
        let (version, fields) = text.split_once(':').ok_or_else(bad)?;
        match version.parse().map_err(|_| bad())? {
            VERSION => Self::parse_fields(fields).ok_or_else(bad),
            launcher => Err(LaunchError::Version { launcher }),
        }
    }

    fn parse_fields(fields: &str) -> Option<Self> {
        let [fd, inode, rank, size] = *fields.split(':').collect::<Vec<_>>() else { return None };
        let ticket = Self {
            fd: fd.parse().ok()?,
            inode: inode.parse().ok()?,
            rank: rank.parse().ok()?,
            size: size.parse().ok()?,
        };
        (ticket.fd > 2 && ticket.rank < ticket.size).then_some(ticket)
    }
}

impl fmt::Display for Ticket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{VERSION}:{}:{}:{}:{}", self.fd, self.inode, self.rank, self.size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_version_is_refused_whatever_its_fields() {
        assert!(matches!(Ticket::parse("99:new"), Err(LaunchError::Version { launcher: 99 })));
    }

    #[test]
    fn nonsense_is_refused() {
        for text in ["x", "1:", "1:-1:5:0:2", "1:1:5:0:2", "1:9:5:2:2", "1:9:5:0:2:0"] {
            assert!(matches!(Ticket::parse(text), Err(LaunchError::BadVariable { .. })), "{text}");
        }
    }
}
