//! What each imitated provider demands and offers.

use rma_fabric_sys::*;

use crate::nic::{self, Nic};

#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    Unsupported,
    Reliable,
    Lossy,
    /// It has an fd, which traffic never makes readable.
    Mute,
}

#[derive(Clone, Copy)]
pub struct Personality {
    pub name: &'static str,
    pub nics: &'static [Nic],
    pub most_domains: usize,
    /// A closed key goes on working, unless the registration has `OFI_MR_NOCACHE` and the provider `heeds_no_cache`.
    pub caches_keys: bool,
    pub heeds_no_cache: bool,
    pub emulates_reads: bool,
    pub mode: u64,
    pub mr_mode: u32,
    pub key_size: usize,
    pub addr_format: u32,
    pub addr_len: usize,
    pub wait: Wait,
    pub reorders: bool,
    /// As over tcp, a message waits for all reads of its sender's memory. It then takes a receive,
    /// and holds that until its sender runs.
    pub streams: bool,
    /// How many posts to a new peer are refused.
    pub refusals: u32,
    /// Of the transmit queue, and of the receive queue.
    pub queue_size: usize,
    pub max_cq_size: usize,
    pub max_msg_size: usize,
    pub inject_size: usize,
}

/// For local and remote vectors, on every personality.
pub const IOV_LIMIT: usize = 1;

const PLAIN: Personality = Personality {
    name: "",
    nics: nic::PLAIN,
    most_domains: usize::MAX,
    caches_keys: false,
    heeds_no_cache: false,
    emulates_reads: false,
    mode: 0,
    mr_mode: 0,
    key_size: 4,
    addr_format: FI_FORMAT_UNSPEC,
    addr_len: 16,
    wait: Wait::Reliable,
    reorders: false,
    streams: false,
    refusals: 0,
    queue_size: 2048,
    max_cq_size: usize::MAX,
    max_msg_size: 1 << 30,
    inject_size: 0,
};

const PINNED: u32 = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

static EFA: Personality = Personality {
    name: "efa",
    nics: nic::EFA,
    mode: FI_CONTEXT2,
    mr_mode: PINNED,
    addr_format: FI_ADDR_EFA,
    addr_len: 32,
    reorders: true,
    refusals: 3,
    queue_size: 4096,
    ..PLAIN
};

static CXI: Personality = Personality {
    name: "cxi",
    nics: nic::CXI,
    most_domains: 255,
    mr_mode: FI_MR_ENDPOINT | FI_MR_ALLOCATED,
    addr_format: FI_ADDR_CXI,
    addr_len: 8,
    wait: Wait::Lossy,
    queue_size: 1024,
    max_msg_size: u32::MAX as usize,
    inject_size: 192,
    ..PLAIN
};

static VERBS: Personality = Personality {
    name: "verbs;ofi_rxm",
    nics: nic::VERBS,
    caches_keys: true,
    heeds_no_cache: true,
    mr_mode: PINNED,
    addr_format: FI_SOCKADDR_IB,
    refusals: 3,
    inject_size: 192,
    ..PLAIN
};

static PSM3: Personality = Personality { name: "psm3", wait: Wait::Mute, ..PLAIN };

static TINY: Personality = Personality {
    name: "tiny",
    mr_mode: FI_MR_LOCAL,
    key_size: 2,
    addr_len: 7,
    queue_size: 4,
    max_cq_size: 16,
    max_msg_size: 16 << 10,
    inject_size: 16,
    ..PLAIN
};

static STREAM: Personality =
    Personality { name: "stream", wait: Wait::Unsupported, streams: true, ..PLAIN };

impl Personality {
    pub fn named(name: &str) -> Option<&'static Self> {
        [&CXI, &EFA, &VERBS, &PSM3, &TINY, &STREAM].into_iter().find(|known| known.name == name)
    }

    /// Those that a hint of `name` lists.
    pub fn listed(name: &str) -> Vec<&'static Self> {
        if name.is_empty() {
            vec![&CXI, &EFA, &VERBS]
        } else {
            Self::named(name).into_iter().collect()
        }
    }

    /// What it is to a caller of version `api` that offers `mr_mode` and asks for `caps`.
    pub fn adapted(&self, api: u32, mr_mode: u32, caps: u64) -> Self {
        let is_remote_only = caps & (FI_REMOTE_COMM | FI_LOCAL_COMM) == FI_REMOTE_COMM;
        match self.name {
            "cxi" if mr_mode & FI_MR_PROV_KEY != 0 => Self {
                mr_mode: self.mr_mode | FI_MR_PROV_KEY,
                key_size: 8,
                caches_keys: true,
                ..*self
            },
            "efa" => Self {
                wait: if is_remote_only { Wait::Reliable } else { Wait::Unsupported },
                emulates_reads: api < (1 << 16 | 18),
                ..*self
            },
            _ => *self,
        }
    }

    pub fn has(&self, mr_mode: u32) -> bool {
        self.mr_mode & mr_mode != 0
    }

    /// It starts with no address family, and ends with what tells it apart so that truncation shows.
    pub fn address(&self, serial: u32) -> Vec<u8> {
        let mut address = vec![0xfe; self.addr_len - size_of::<u32>()];
        address.extend(serial.to_be_bytes());
        address
    }
}
