//! How many unfinished posts each peer may have.
//!
//! No provider gives a post back on request, so a peer that is stopped or cut off keeps all that it has.
//! Where the provider's room is limited, only half of it goes to whoever comes first.

/// Enough to keep a connection busy.
const FULL: usize = 64;
/// The other half lasts for this many peers.
const RESERVED_FOR: usize = 512;

pub(super) struct Shares {
    room: usize,
    used: usize,
}

impl Shares {
    pub(super) fn new(room: usize) -> Self {
        Self { room, used: 0 }
    }

    /// Whether a peer that has `posts` may have another.
    #[inline]
    pub(super) fn allows(&self, posts: usize) -> bool {
        let reserve = self.room / 2;
        let is_crowded = self.used >= self.room - reserve;
        let share = if is_crowded { (reserve / RESERVED_FOR).clamp(1, FULL) } else { FULL };
        posts < share && self.used < self.room
    }

    #[inline]
    pub(super) fn on_posted(&mut self) {
        self.used += 1;
    }

    #[inline]
    pub(super) fn on_ended(&mut self) {
        self.used -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What a new peer that never answers comes to hold.
    fn fill(shares: &mut Shares) -> usize {
        (0..)
            .take_while(|&posts| shares.allows(posts).then(|| shares.on_posted()).is_some())
            .count()
    }

    #[test]
    fn peers_that_never_answer_leave_room_for_the_next() {
        let mut unlimited = Shares::new(usize::MAX);
        assert!((0..10_000).all(|_| fill(&mut unlimited) == FULL));
        for room in [1024, 2048, 3072] {
            let mut shares = Shares::new(room);
            assert_eq!(fill(&mut shares), FULL);
            assert!((0..RESERVED_FOR).all(|_| fill(&mut shares) > 0));
            (0..room / 2 + FULL).for_each(|_| shares.on_ended());
            assert_eq!(fill(&mut shares), FULL);
        }
    }
}
