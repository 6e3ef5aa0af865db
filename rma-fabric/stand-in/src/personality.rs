//! What each imitated provider demands and offers.

use rma_fabric_sys::*;

#[derive(Clone, Copy, PartialEq)]
pub enum Wait {
    Unsupported,
    Reliable,
    Lossy,
}

pub struct Personality {
    pub name: &'static str,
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

static EFA: Personality = Personality {
    name: "efa",
    mode: FI_CONTEXT2,
    mr_mode: FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY,
    key_size: 8,
    addr_format: FI_ADDR_EFA,
    addr_len: 32,
    wait: Wait::Unsupported,
    reorders: true,
    streams: false,
    refusals: 3,
    queue_size: 4096,
    max_cq_size: usize::MAX,
    max_msg_size: 1 << 30,
    inject_size: 0,
};

static CXI: Personality = Personality {
    name: "cxi",
    mode: 0,
    mr_mode: FI_MR_ENDPOINT | FI_MR_ALLOCATED,
    key_size: 4,
    addr_format: FI_ADDR_CXI,
    addr_len: 8,
    wait: Wait::Lossy,
    reorders: false,
    streams: false,
    refusals: 0,
    queue_size: 1024,
    max_cq_size: usize::MAX,
    max_msg_size: u32::MAX as usize,
    inject_size: 192,
};

static TINY: Personality = Personality {
    name: "tiny",
    mode: 0,
    mr_mode: FI_MR_LOCAL,
    key_size: 2,
    addr_format: FI_FORMAT_UNSPEC,
    addr_len: 7,
    wait: Wait::Reliable,
    reorders: false,
    streams: false,
    refusals: 0,
    queue_size: 4,
    max_cq_size: 16,
    max_msg_size: 16 << 10,
    inject_size: 16,
};

static STREAM: Personality = Personality {
    name: "stream",
    mode: 0,
    mr_mode: 0,
    key_size: 4,
    addr_format: FI_FORMAT_UNSPEC,
    addr_len: 16,
    wait: Wait::Unsupported,
    reorders: false,
    streams: true,
    refusals: 0,
    queue_size: 2048,
    max_cq_size: usize::MAX,
    max_msg_size: 1 << 30,
    inject_size: 0,
};

impl Personality {
    pub fn named(name: &str) -> Option<&'static Self> {
        [&CXI, &EFA, &TINY, &STREAM].into_iter().find(|known| known.name == name)
    }

    /// Those that a hint of `name` lists.
    pub fn listed(name: &str) -> Vec<&'static Self> {
        if name.is_empty() { vec![&CXI, &EFA] } else { Self::named(name).into_iter().collect() }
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
