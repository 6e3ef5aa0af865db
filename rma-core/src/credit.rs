//! Credits bound what one peer can make another hold.
//!
//! Each kind of traffic has a pool of its own, so a flood of one kind never blocks another.

use crate::error::Violation;

/// Messages from one sender that have not been received.
pub const MESSAGES: u32 = 1 << 16;
/// Bytes of unreceived messages that came with their data. Beyond this, messages come as bare announcements.
pub const EAGER_BYTES: u32 = 1 << 20;
/// A message of up to this many bytes costs no eager credit: its envelope is larger, and [`MESSAGES`] bounds those.
const FREE_BYTES: usize = 64;
/// Distinct tags on which one sender's notifications have not been awaited.
pub const NOTICES: u32 = 1 << 16;
/// Requests that have not been answered. The answer returns the credit.
pub const REQUESTS: u32 = 1 << 10;
/// Packets that have not been answered.
pub const PACKETS: usize = 64;

/// What a message of `len` bytes takes of [`EAGER_BYTES`].
#[inline(always)]
pub fn eager_cost(len: usize) -> u32 {
    if len <= FREE_BYTES { 0 } else { len as u32 }
}

/// The sender's side of a pool of `SIZE`.
#[derive(Default)]
pub struct Wallet<const SIZE: u32> {
    spent: u32,
}

impl<const SIZE: u32> Wallet<SIZE> {
    #[inline(always)]
    pub fn has(&self, amount: u32) -> bool {
        self.spent + amount <= SIZE
    }

    /// How far the sender has spent past `SIZE`.
    pub fn debt(&self) -> usize {
        self.spent.saturating_sub(SIZE) as usize
    }

    /// Spends credit. The total may exceed `SIZE` only by what the receiver has [allowed](Ledger::allow_overdraft).
    #[inline(always)]
    pub fn spend(&mut self, amount: u32) {
        self.spent += amount;
    }

    pub fn refund(&mut self, amount: u32) -> Result<(), Violation> {
        self.spent = self
            .spent
            .checked_sub(amount)
            .ok_or(Violation("it returned credit that it never had"))?;
        Ok(())
    }
}

/// The receiver's side of a pool of `SIZE`.
#[derive(Default)]
pub struct Ledger<const SIZE: u32> {
    /// Spent by the sender, and not yet returned.
    out: u32,
    /// The part of `out` that is free again.
    owed: u32,
    overdraft: u32,
}

impl<const SIZE: u32> Ledger<SIZE> {
    #[inline(always)]
    pub fn charge(&mut self, amount: u32) -> Result<(), Violation> {
        if amount > self.unspent() {
            let left = self.overdraft.checked_sub(amount);
            self.overdraft = left.ok_or(Violation("it sent more than its credit allows"))?;
        }
        self.out += amount;
        Ok(())
    }

    /// Whether a nonzero `amount` can be charged and released without making a return of credit due.
    #[inline(always)]
    pub fn can_pass(&self, amount: u32) -> bool {
        amount < self.unspent().min((SIZE / 4).saturating_sub(self.owed))
    }

    #[inline(always)]
    pub fn unspent(&self) -> u32 {
        SIZE.saturating_sub(self.out)
    }

    /// Charges and releases an `amount` that is unspent.
    #[inline(always)]
    pub fn pass(&mut self, amount: u32) {
        self.out += amount;
        self.owed += amount;
    }

    /// How far the sender has gone past `SIZE`.
    pub fn debt(&self) -> usize {
        self.out.saturating_sub(SIZE) as usize
    }

    /// Allows the sender to spend one more credit, once, when it has none left.
    pub fn allow_overdraft(&mut self) {
        self.overdraft = self.overdraft.saturating_add(1);
    }

    #[inline(always)]
    pub fn is_spent(&self) -> bool {
        self.out >= SIZE
    }

    #[inline(always)]
    pub fn release(&mut self, amount: u32) {
        self.owed += amount;
    }

    /// Credit goes back in batches, or at once if the sender has none left.
    #[inline(always)]
    pub fn is_due(&self) -> bool {
        self.owed >= SIZE / 4 || (self.is_spent() && self.owed > 0)
    }

    pub fn take_owed(&mut self) -> u32 {
        self.out -= self.owed;
        std::mem::take(&mut self.owed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn credit_returns_in_batches_or_when_the_sender_is_stuck() {
        let mut ledger = Ledger::<16>::default();
        ledger.charge(15).unwrap();
        ledger.release(3);
        assert!(!ledger.is_due());
        ledger.charge(1).unwrap();
        assert!(ledger.is_due());
        assert!(ledger.charge(1).is_err());
        assert_eq!(ledger.take_owed(), 3);
        ledger.release(4);
        assert!(ledger.is_due());
    }

    #[test]
    fn a_wallet_cannot_be_overfilled() {
        let mut wallet = Wallet::<4>::default();
        wallet.spend(4);
        assert!(!wallet.has(1));
        assert!(wallet.refund(5).is_err());
        wallet.refund(4).unwrap();
        assert!(wallet.has(4));
    }
}
