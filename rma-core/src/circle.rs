//! A circle is a group's collectives, one after another: those of a world, or the fences of a window.
//!
//! At each [meeting](crate::doubling), partners swap a letter: their intent, any fault, and the data
//! if it is small. A rank that has a fault still goes to every meeting, so the ranks stay in step and
//! the next collective can succeed. A rank that is lost or leaves stops the circle for good instead.
//! Whoever learns of that tells its partners as its own collective fails, and any that write later.

use std::sync::Arc;

use crate::Rank;
use crate::collective::{Call, Errand, Intent, inline};
use crate::doubling::Doubling;
use crate::error::{Cause, Error, Result, Violation};
use crate::fault::Fault;
use crate::group::Group;
use crate::wire::{Broken, Letter};

/// A partner writes again only when it has our answer, which we send having read all but its last.
const MOST_UNREAD: usize = 2;

pub struct Circle {
    id: u64,
    group: Arc<Group>,
    /// How many collectives have run to their end.
    ended: u64,
    round: Option<Round>,
    unread: Vec<Unread>,
    /// The first collective that cannot end, and why.
    obstacle: Option<(u64, Error)>,
    /// Those who are yet to hear of it, and whether our partners have been among them.
    untold: Vec<Rank>,
    has_told_partners: bool,
}

struct Round {
    call: Call,
    intent: Intent,
    step: u32,
    stage: Stage,
    error: Option<Error>,
}

enum Stage {
    Between,
    Writing(Errand),
    Waiting(Errand),
    Exchanging,
}

struct Unread {
    from: Rank,
    letter: Letter,
    data: Vec<u8>,
}

pub enum Step {
    /// The [letter](Circle::letter) for this rank is to be sent.
    Write(Rank),
    /// The partners agree, and this is the inline data. [`Circle::on_exchanged`] follows when all has moved.
    Exchange(Errand, Vec<u8>),
    End(Result<()>),
    Tell(Rank, Broken),
}

impl Round {
    /// The partner starts to move large data once it has our letter, so from then on we must see that through.
    fn is_committed(&self) -> bool {
        match &self.stage {
            Stage::Waiting(errand) => self.error.is_none() && errand.is_large(),
            stage => matches!(stage, Stage::Exchanging),
        }
    }

    fn read(&mut self, errand: &Errand, Unread { from, letter, data }: &Unread) -> Result<()> {
        let discord = |why: String| Err(Cause::Discord { rank: *from, why }.into());
        if letter.fault.is_loss() {
            Err(letter.fault.error(*from))
        } else if !self.intent.agree(letter.intent) {
            discord(format!(
                "{}, and this rank {}",
                letter.intent.describe(),
                self.intent.describe()
            ))
        } else if !letter.fault.is_none() {
            Err(letter.fault.error(*from))
        } else if data.len() != inline(&errand.take).len() {
            discord("sent data of the wrong length".into())
        } else {
            Ok(())
        }
    }
}

impl Circle {
    pub fn new(id: u64, group: Arc<Group>) -> Self {
        let (ended, round, unread, obstacle, untold, has_told_partners) = Default::default();
        Self { id, group, ended, round, unread, obstacle, untold, has_told_partners }
    }

    pub fn group(&self) -> &Arc<Group> {
        &self.group
    }

    /// Letters may come before a split has told us who the members are.
    pub fn set_group(&mut self, group: Arc<Group>) {
        self.group = group;
    }

    pub fn partners(&self) -> impl Iterator<Item = Rank> {
        let places = Doubling::new(self.group.place, self.group.size).partners();
        places.map(|place| self.group.member(place))
    }

    #[inline]
    pub fn is_idle(&self) -> bool {
        self.round.is_none()
    }

    pub fn obstacle(&self) -> Option<&Error> {
        self.obstacle.as_ref().map(|(_, error)| error)
    }

    /// Starts the next collective, once idle. A rank that has `failed` takes its turn, so that the others fail too.
    #[inline]
    pub fn begin(&mut self, call: Call, failed: Option<Error>) {
        let (intent, stage) = (call.intent(), Stage::Between);
        self.round = Some(Round { call, intent, step: 0, stage, error: failed });
    }

    /// What is to be done next, until there is more news.
    #[inline]
    pub fn next_step(&mut self) -> Option<Step> {
        loop {
            if self.obstacle.is_some()
                && let Some(step) = self.stop_if_obstructed()
            {
                return Some(step);
            }
            let round = self.round.as_mut()?;
            match &round.stage {
                Stage::Between => {
                    let disagree = round.error.is_some();
                    let Some(errand) = round.call.errand(&self.group, round.step, disagree) else {
                        self.ended += 1;
                        return Some(Step::End(self.round.take()?.error.map_or(Ok(()), Err)));
                    };
                    let partner = errand.partner;
                    (round.stage, round.step) = (Stage::Writing(errand), round.step + 1);
                    return Some(Step::Write(partner));
                }
                Stage::Waiting(errand) => {
                    let at = self.unread.iter().position(|unread| unread.from == errand.partner)?;
                    let (unread, errand) = (self.unread.remove(at), errand.clone());
                    round.error = round.error.take().or_else(|| round.read(&errand, &unread).err());
                    if round.error.is_none() && !(errand.give.is_empty() && errand.take.is_empty())
                    {
                        round.stage = Stage::Exchanging;
                        return Some(Step::Exchange(errand, unread.data));
                    }
                    round.stage = Stage::Between;
                }
                Stage::Writing(_) | Stage::Exchanging => return None,
            }
        }
    }

    #[cold]
    fn stop_if_obstructed(&mut self) -> Option<Step> {
        let (_, error) = self.obstacle.clone().filter(|(first, _)| *first <= self.ended)?;
        if let Some(round) = &self.round {
            let is_over = matches!(round.stage, Stage::Between)
                && round.step > 0
                && round.call.errand(&self.group, round.step, round.error.is_some()).is_none();
            if is_over || round.is_committed() {
                return None;
            }
            if !std::mem::replace(&mut self.has_told_partners, true) {
                self.untold = self.partners().collect();
            }
        }
        self.untold.extend(self.unread.drain(..).map(|unread| unread.from));
        let fault = Fault::of(&error, self.group.rank());
        match self.untold.pop() {
            Some(rank) => {
                Some(Step::Tell(rank, Broken { circle: self.id, first: self.ended, fault }))
            }
            None => self.round.take().map(|_| Step::End(Err(error))),
        }
    }

    /// The letter that is due to `partner`, if one is, and the bytes of the data that go with it.
    #[inline]
    pub fn letter(&self, partner: Rank) -> Option<(Letter, std::ops::Range<usize>)> {
        let Round { intent, stage: Stage::Writing(errand), error, .. } = self.round.as_ref()?
        else {
            return None;
        };
        let (fault, data) = match error {
            Some(error) => (Fault::of(error, self.group.rank()), 0..0),
            None => (Fault::default(), inline(&errand.give)),
        };
        (errand.partner == partner)
            .then_some((Letter { circle: self.id, intent: *intent, fault }, data))
    }

    /// The transport has the letter. A rank that went on sooner might leave with it unsent.
    #[inline]
    pub fn on_sent(&mut self) {
        if let Some(Round { stage, .. }) = &mut self.round
            && let Stage::Writing(errand) = stage
        {
            *stage = Stage::Waiting(errand.clone());
        }
    }

    pub fn on_exchanged(&mut self, result: Result<()>) {
        let round = self.round.as_mut().expect("a round outlasts its exchange");
        (round.stage, round.error) = (Stage::Between, result.err());
    }

    #[inline]
    pub fn on_letter(
        &mut self,
        from: Rank,
        letter: Letter,
        data: &[u8],
    ) -> std::result::Result<(), Violation> {
        if self.unread.iter().filter(|unread| unread.from == from).count() == MOST_UNREAD {
            return Err(Violation("it went ahead in a collective"));
        }
        self.unread.push(Unread { from, letter, data: data.into() });
        Ok(())
    }

    /// Collectives from number `first` on cannot end.
    pub fn obstruct(&mut self, first: u64, error: Error) {
        if self.obstacle.as_ref().is_none_or(|(known, _)| first.max(self.ended) < *known) {
            self.obstacle = Some((first, error));
        }
    }

    pub fn on_broken(&mut self, from: Rank, broken: Broken) {
        self.obstruct(broken.first, broken.fault.error(from));
        if broken.first <= self.ended {
            self.stop_waiting_for(from);
        }
    }

    /// `rank` will write no more. That stops only a collective that needs it to.
    pub fn on_gone(&mut self, rank: Rank, error: &Error) {
        if self.stop_waiting_for(rank) {
            self.obstruct(self.ended, error.clone());
        }
    }

    fn stop_waiting_for(&mut self, rank: Rank) -> bool {
        match &mut self.round {
            Some(Round { stage, .. }) => match stage {
                Stage::Writing(errand) | Stage::Waiting(errand) if errand.partner == rank => {
                    // It will not act on our letter, so that commits us to nothing.
                    *stage = Stage::Writing(errand.clone());
                    true
                }
                _ => false,
            },
            None => false,
        }
    }
}

#[cfg(test)]
mod tests;
