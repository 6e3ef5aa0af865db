//! [`AllocStats`].

/// Remote allocation between this rank and one peer at one moment, from [`Peer::alloc_stats`](crate::Peer::alloc_stats).
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AllocStats {
    pub(crate) leases: usize,
    pub(crate) leased: usize,
    pub(crate) blocks: usize,
    pub(crate) free: usize,
    pub(crate) largest_hole: usize,
    pub(crate) lent: usize,
}

impl AllocStats {
    /// The chunks of the peer's heap that this rank holds.
    pub fn leases(&self) -> usize {
        self.leases
    }

    /// Their bytes.
    pub fn leased(&self) -> usize {
        self.leased
    }

    /// The allocations in them that are alive.
    pub fn blocks(&self) -> usize {
        self.blocks
    }

    /// The bytes in them that are not free. An allocation takes a multiple of 64, and keeps them if it is delivered.
    pub fn used(&self) -> usize {
        self.leased - self.free
    }

    /// The bytes in them that are free.
    pub fn free(&self) -> usize {
        self.free
    }

    /// The longest run of those. No run spans two leases.
    pub fn largest_hole(&self) -> usize {
        self.largest_hole
    }

    /// External fragmentation: 1 less the share of the free bytes that the largest hole has, or 0 if none are free.
    pub fn fragmentation(&self) -> f64 {
        if self.free == 0 { 0.0 } else { 1.0 - self.largest_hole as f64 / self.free as f64 }
    }

    /// The other way round: the bytes of this rank's heap that count against the peer's quota.
    pub fn lent(&self) -> usize {
        self.lent
    }
}
