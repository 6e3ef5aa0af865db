//! The ranks of one world, and their numbers there.

use crate::Rank;

/// The ranks of a world. A *place* is a rank's number in the group; frames always use its number in the job.
#[derive(Debug)]
pub struct Group {
    /// Our own place.
    pub place: Rank,
    pub size: Rank,
    /// An estimate of how often the host changes from one place to the next, plus one. It affects only speed.
    pub hosts: Rank,
    /// How many consecutive ranks of the job are taken to share a host.
    per_host: Rank,
    /// `None` for the whole job, which needs no table.
    members: Option<Members>,
}

#[derive(Debug)]
struct Members {
    by_place: Box<[Rank]>,
    /// Each rank with its place, in the order of the ranks.
    by_rank: Box<[(Rank, Rank)]>,
}

impl Group {
    pub fn whole(rank: Rank, size: Rank) -> Self {
        Self { place: rank, size, hosts: 1, per_host: Rank::MAX, members: None }
    }

    /// The same whole job, with `per_host` consecutive ranks on each host.
    pub fn on_hosts(self, per_host: Rank) -> Self {
        let per_host = per_host.max(1);
        Self { hosts: self.size.div_ceil(per_host), per_host, ..self }
    }

    /// The group of the ranks with our colour, ordered by key and then by place. `choices` has each place's two values.
    pub fn split(&self, choices: &[[u64; 2]]) -> Self {
        let [ours, _] = choices[self.place as usize];
        let alike = (0..).zip(choices).filter(|(_, [colour, _])| *colour == ours);
        let mut order: Vec<(u64, Rank)> = alike.map(|(place, &[_, key])| (key, place)).collect();
        order.sort_unstable();
        let by_place: Box<[Rank]> = order.iter().map(|&(_, place)| self.member(place)).collect();
        let mut by_rank: Box<[_]> = by_place.iter().copied().zip(0..).collect();
        by_rank.sort_unstable();
        let place = order.iter().take_while(|&&(_, place)| place != self.place).count() as Rank;
        let (size, per_host) = (order.len() as Rank, self.per_host);
        let hosts =
            by_place.chunk_by(|one, next| one / per_host == next / per_host).count() as Rank;
        Self { place, size, hosts, per_host, members: Some(Members { by_place, by_rank }) }
    }

    /// Our own number in the job.
    pub fn rank(&self) -> Rank {
        self.member(self.place)
    }

    #[inline(always)]
    pub fn member(&self, place: Rank) -> Rank {
        self.members.as_ref().map_or(place, |members| members.by_place[place as usize])
    }

    #[inline(always)]
    pub fn place_of(&self, rank: Rank) -> Option<Rank> {
        let Some(Members { by_rank, .. }) = &self.members else {
            return (rank < self.size).then_some(rank);
        };
        by_rank.binary_search_by_key(&rank, |entry| entry.0).ok().map(|at| by_rank[at].1)
    }

    pub fn contains(&self, rank: Rank) -> bool {
        self.place_of(rank).is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_split_orders_by_key_and_then_by_place_and_can_be_split_again() {
        let group = Group::whole(3, 5).split(&[[1, 9], [0, 0], [1, 2], [1, 9], [1, 2]]);
        assert_eq!([0, 1, 2, 3].map(|place| group.member(place)), [2, 4, 0, 3]);
        assert_eq!((group.place, group.size, group.rank()), (3, 4, 3));
        assert_eq!([4, 1, 7].map(|rank| group.place_of(rank)), [Some(1), None, None]);
        let again = group.split(&[[0, 0], [5, 1], [0, 0], [5, 0]]);
        assert_eq!((again.place, again.member(0), again.member(1)), (0, 3, 4));
    }

    #[test]
    fn a_split_counts_the_changes_of_host_in_its_own_order() {
        let job = Group::whole(0, 4).on_hosts(2);
        let hosts = |choices: [[u64; 2]; 4]| job.split(&choices).hosts;
        assert_eq!(job.hosts, 2);
        assert_eq!(hosts([[0, 0], [0, 0], [1, 0], [1, 0]]), 1);
        assert_eq!(hosts([[0, 0], [0, 2], [0, 1], [0, 3]]), 4);
    }
}
