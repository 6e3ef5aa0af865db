//! Moves data. Each read of a CQ takes what goes from or to its endpoints one step further.

use rma_fabric_sys::*;

use super::post::{Data, Flight};
use super::queue::Completion;
use super::{Buffer, Id, Network, Outcome, Verb};

/// How many neighbours may change places in one step.
const REORDER_WINDOW: usize = 4;

const NOT_CONNECTED: u32 = libc::ENOTCONN as u32;
const NO_ACCESS: u32 = libc::EACCES as u32;

impl Data {
    fn len(&self) -> usize {
        match self {
            Self::InPlace(buffer) => buffer.memory.len(),
            Self::Copied(bytes) => bytes.len(),
        }
    }

    fn take(&mut self) -> Vec<u8> {
        match self {
            Self::InPlace(buffer) => buffer.memory.load(),
            Self::Copied(bytes) => std::mem::take(bytes),
        }
    }
}

impl Flight {
    /// All of it that decides whether it can step.
    fn kind(&self) -> (Id, Id, bool, bool) {
        (self.from, self.to, self.is_ready_message(), self.receive.is_some())
    }

    fn is_ready_message(&self) -> bool {
        self.delay == 0 && matches!(self.verb, Verb::Send)
    }
}

impl Network {
    fn is_cut_off(&self, flight: &Flight) -> bool {
        !self.endpoints.has(flight.to) || self.endpoints.0[&flight.from].links[&flight.to].is_broken
    }

    fn is_streaming(&self, flight: &Flight) -> bool {
        flight.is_ready_message()
            && self.personality(flight.from).streams
            && !self.is_cut_off(flight)
    }

    /// Whether a read of `queue` would take `flight` further.
    fn can_step(&self, flight: &Flight, queue: Id) -> bool {
        let reports_here = |id| self.endpoints.0.get(id).is_some_and(|e| e.queue == Some(queue));
        if self.is_unplugged(flight.from) || self.is_unplugged(flight.to) {
            return false;
        } else if self.is_streaming(flight) {
            let goes_first = |other: &Flight| {
                matches!(other.verb, Verb::Read(_))
                    && (other.to, other.from) == (flight.from, flight.to)
            };
            return match flight.receive {
                Some(_) => reports_here(&flight.from),
                None => {
                    reports_here(&flight.to)
                        && !self.endpoints.0[&flight.to].receives.is_empty()
                        && !self.flights.iter().any(goes_first)
                }
            };
        }
        (reports_here(&flight.from) || reports_here(&flight.to))
            && (flight.delay > 0
                || !matches!(flight.verb, Verb::Send)
                || self.is_cut_off(flight)
                || !self.endpoints.0[&flight.to].receives.is_empty())
    }

    /// The places of the flights that can step. A flood is a long run of like ones, for which one answer serves.
    pub(super) fn turns(&self, queue: Id) -> impl Iterator<Item = usize> {
        let mut last = None;
        (0..self.flights.len()).filter(move |&place| {
            let flight = &self.flights[place];
            last.take_if(|(kind, _)| *kind != flight.kind());
            last.get_or_insert_with(|| (flight.kind(), self.can_step(flight, queue))).1
        })
    }

    pub(super) fn progress(&mut self, queue: Id) {
        let mut turns: Vec<usize> = self.turns(queue).collect();
        if turns.is_empty() {
            return;
        }
        if self.personality(queue).reorders {
            for window in turns.chunks_mut(REORDER_WINDOW) {
                for i in 1..window.len() {
                    window.swap(i, self.dice.roll() as usize % (i + 1));
                }
            }
        }
        let mut flights: Vec<_> = self.flights.drain(..).map(Some).collect();
        // An earlier turn may have used the last receive.
        let mut stuck = None;
        for turn in turns {
            let kind = flights[turn].as_ref().map(Flight::kind);
            match flights[turn].take_if(|flight| kind != stuck && self.can_step(flight, queue)) {
                Some(flight) => flights[turn] = self.step(flight),
                None => stuck = kind,
            }
        }
        self.flights.extend(flights.into_iter().flatten());
    }

    /// Gives the flight back unless it has ended.
    fn step(&mut self, mut flight: Flight) -> Option<Flight> {
        if flight.delay > 0 {
            flight.delay -= 1;
            if flight.delay == 0 && flight.completes_early && !self.is_cut_off(&flight) {
                flight.data = Data::Copied(flight.data.take());
                self.report(&mut flight, Ok(()));
            }
            return Some(flight);
        }
        if self.is_streaming(&flight) && flight.receive.is_none() {
            flight.receive = self.endpoints.get(flight.to).receives.pop_front();
            return Some(flight);
        }
        let outcome = self.land(&mut flight);
        self.report(&mut flight, outcome);
        self.endpoints.get(flight.from).transmits -= 1;
        // Room in the transmit queue is news even if nothing completed.
        self.wake(flight.from);
        None
    }

    fn report(&mut self, flight: &mut Flight, outcome: Outcome) {
        let class = if matches!(flight.verb, Verb::Send) { FI_MSG } else { FI_RMA };
        let (endpoint, flags, error) =
            (flight.from, class | flight.verb.flag(), outcome.err().unwrap_or(0));
        let anonymous = Completion { endpoint, flags, error, context: 0, len: 0, excess: 0 };
        let context = flight.context.take();
        if error != 0 && (context.is_none() || error == NOT_CONNECTED && self.dice.one_in(2)) {
            self.complete(anonymous);
        }
        if let Some(context) = context {
            self.complete(Completion { context, ..anonymous });
        }
    }

    fn land(&mut self, flight: &mut Flight) -> Outcome {
        if self.is_cut_off(flight) {
            return Err(NOT_CONNECTED);
        }
        let (remote, access) = match flight.verb {
            Verb::Send => {
                let receive =
                    flight.receive.or_else(|| self.endpoints.get(flight.to).receives.pop_front());
                return self.deliver(flight.to, receive.ok_or(FI_ENORX)?, &flight.data.take());
            }
            Verb::Read(remote) => (remote, FI_REMOTE_READ),
            Verb::Write(remote) => (remote, FI_REMOTE_WRITE),
        };
        let Some(exposed) = self.expose(flight.to, remote, flight.data.len(), access) else {
            self.endpoints.get(flight.from).links.entry(flight.to).or_default().is_broken = true;
            return Err(NO_ACCESS);
        };
        match (flight.verb, &mut flight.data) {
            (Verb::Read(_), Data::InPlace(buffer)) => exposed.copy_to(buffer.memory),
            (_, Data::InPlace(buffer)) => buffer.memory.copy_to(exposed),
            (_, Data::Copied(bytes)) => exposed.store(bytes),
        }
        Ok(())
    }

    fn deliver(&mut self, endpoint: Id, receive: (Buffer, usize), message: &[u8]) -> Outcome {
        let (buffer, context) = receive;
        let len = message.len().min(buffer.memory.len());
        buffer.memory.store(&message[..len]);
        let excess = message.len() - len;
        let error = if excess > 0 { FI_ETRUNC } else { 0 };
        self.complete(Completion {
            endpoint,
            context,
            flags: FI_MSG | FI_RECV,
            len,
            excess,
            error,
        });
        Ok(())
    }
}
