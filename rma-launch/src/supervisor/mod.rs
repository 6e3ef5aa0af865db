//! Runs a job: one thread that sleeps until a rank, a signal or a deadline needs it.

mod blame;
mod events;
mod exchange;
mod finish;
mod group;
mod leftovers;
mod links;
mod patience;
mod shutdown;
mod signals;
mod spawn;

use std::sync::Arc;
use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::process::{Signal, kill_current_process_group};

use self::blame::{Blame, Failure};
use self::events::{Events, Source};
use self::group::Group;
use self::links::{Links, News};
use self::shutdown::{Shutdown, Step};
use self::signals::Signals;
use crate::error::During;
use crate::stdio::{self, Output, Pipes};
use crate::terminal::{Lending, Terminal};
use crate::{Exit, Job, LaunchError};

const ACTION: &str = "supervise the ranks";
const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];

struct Supervisor {
    // Dropped first, so that on an error the ranks die before they can complain of closed sockets.
    group: Group,
    links: Links,
    output: Output,
    events: Events,
    signals: Signals,
    terminal: Arc<Terminal>,
    blame: Blame,
    shutdown: Shutdown,
    keep_going: bool,
    /// The signals sent to the ranks on behalf of whoever signalled the launcher.
    forwarded: Vec<Signal>,
    /// The first signal that asked the launcher to end.
    told_to_end: Option<Signal>,
    /// The interrupt that a rank has died of, or was killed after. It outranks any failure.
    interrupted_by: Option<Signal>,
    /// The signal of a key that the ranks alone have got, because they had the terminal.
    typed: Option<Signal>,
    /// Why the job has failed, unless a rank has.
    error: Option<LaunchError>,
    reported: bool,
}

pub fn run(job: &Job) -> Result<Exit, LaunchError> {
    let mut supervisor = Supervisor::start(job)?;
    while supervisor.group.is_running() {
        supervisor.turn(None).during(ACTION)?;
    }
    supervisor.finish()
}

impl Supervisor {
    fn start(job: &Job) -> Result<Self, LaunchError> {
        use spawn::ACTION;

        spawn::make_room(job.ranks);
        let signals = Signals::catch().during(ACTION)?;
        let events = Events::new(job.ranks).during(ACTION)?;
        events.add(&signals, Source::Other).during(ACTION)?;
        let mut links = Links::new(job.ranks);
        let terminal = Arc::default();
        let mut pipes = Pipes::new();
        let mut group = Group::new(group::SHELL).during(ACTION)?;
        let mut prepare = |rank| -> io::Result<_> {
            let door = links.add(&events)?;
            let [stdout, stderr] = pipes.add()?;
            Ok((door, [stdio::input_for(rank, &terminal)?, stdout, stderr]))
        };
        // Rank 0 starts last. Its use of the terminal stops the whole group, and the launcher
        // would wait for ever for a rank that was stopped before its `exec`.
        let (first_door, first_streams) = prepare(0).during(ACTION)?;
        for rank in 1..job.ranks {
            let (door, streams) = prepare(rank).during(ACTION)?;
            spawn::rank(job, rank, door, streams, &mut group)?;
        }
        spawn::rank(job, 0, first_door, first_streams, &mut group)?;
        let output = pipes.relay().during(ACTION)?;
        events.add(&output, Source::Other).during(ACTION)?;
        Ok(Self {
            group,
            links,
            output,
            events,
            signals,
            terminal,
            blame: Blame::new(job.ranks),
            shutdown: Shutdown::default(),
            keep_going: job.keep_going,
            forwarded: vec![],
            told_to_end: None,
            interrupted_by: None,
            typed: None,
            error: None,
            reported: false,
        })
    }

    /// Handles the next events, and returns by `deadline` if there are none.
    fn turn(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        self.blame.next_round();
        self.serve(self.shutdown.deadline().into_iter().chain(deadline).min())?;
        for signal in self.signals.take() {
            self.note_ending(signal);
            match signal {
                Signal::CHILD => {
                    self.collect()?;
                    self.attend_to_stops();
                }
                Signal::TSTP => self.suspend()?,
                Signal::INT | Signal::TERM
                    if !self.shutdown.on_interrupt(signal, Instant::now()) => {}
                signal => self.forward(signal),
            }
        }
        self.output.update();
        if self.output.error().is_some() {
            self.shutdown.terminate_by(Instant::now());
        }
        if self.shutdown.deadline().is_some_and(|deadline| deadline <= Instant::now()) {
            // A rank that is already dead was not killed by what comes next.
            self.collect()?;
        }
        match self.shutdown.due(Instant::now()) {
            Some(Step::Terminate) => {
                self.report_first();
                self.group.terminate();
            }
            Some(Step::Kill) => self.forward(Signal::KILL),
            None => {}
        }
        Ok(())
    }

    /// Waits for an event, then attends to the sockets in the order they became ready.
    fn serve(&mut self, deadline: Option<Instant>) -> io::Result<()> {
        let mut ready = self.events.wait(time_until(deadline))?;
        // A call socket keeps its place in the queue from its last call, so its closing would seem
        // earlier than it was. The sort is stable.
        ready.sort_by_key(|source| matches!(source, Source::Calls(_)));
        for source in ready {
            self.links.on_ready(source, &self.events)?;
        }
        self.flush()
    }

    fn flush(&mut self) -> io::Result<()> {
        for news in self.links.flush(&self.events)? {
            match news {
                // A dying process closes its sockets one by one, so its peers can leave before its lifeline ends.
                News::Departed(rank) if !self.blame.has_departures() => {
                    [rank]
                        .into_iter()
                        .chain(self.group.exiting())
                        .for_each(|rank| self.blame.on_departure(rank));
                }
                News::Departed(rank) => self.blame.on_departure(rank),
                News::Malformed(rank) => self.output.say(format_args!(
                    "rank {rank} sent the launcher a malformed message and was disconnected"
                )),
            }
        }
        Ok(())
    }

    fn collect(&mut self) -> io::Result<()> {
        let exits = self.group.collect()?;
        // Whatever caused these exits is in the event queue by now, and must be counted first.
        self.serve(Some(Instant::now()))?;
        for (rank, exit) in exits {
            self.links.disconnect(rank, &self.events);
            if exit != Exit::Status(0) && !self.shutdown.has_terminated() {
                self.on_failure(rank, exit);
            }
        }
        self.flush()
    }

    fn on_failure(&mut self, rank: u32, exit: Exit) {
        let died_of = |signal: &Signal| exit == Exit::Killed(signal.as_raw());
        if let Some(signal) = [Signal::INT, Signal::QUIT].into_iter().find(died_of)
            && !self.forwarded.contains(&signal)
            && self.terminal.take_back()
        {
            self.typed = Some(signal);
            self.forwarded.push(signal);
            self.note_ending(signal);
        }
        let forwarded = self.forwarded.iter().any(died_of);
        if forwarded && died_of(&Signal::INT) {
            self.interrupted_by = Some(Signal::INT);
        } else if forwarded && died_of(&Signal::KILL) {
            self.interrupted_by = self.interrupted_by.or(self.shutdown.interrupt());
        }
        let failure = Failure { rank, exit, forwarded };
        self.blame.on_failure(failure);
        if !self.keep_going {
            self.shutdown.on_failure(Instant::now());
        } else if !forwarded {
            self.output.say(failure);
        }
    }

    fn note_ending(&mut self, signal: Signal) {
        if ENDING.contains(&signal) {
            self.told_to_end.get_or_insert(signal);
        }
    }

    /// Does for the ranks what a shell does for a job that the terminal has stopped.
    fn attend_to_stops(&mut self) {
        if self.group.stopped_by(&[Signal::TSTP]).is_some() && self.terminal.take_back() {
            // Ctrl-Z has reached the ranks alone. The launcher gets this signal too, and suspends.
            let _ = kill_current_process_group(Signal::TSTP);
        } else if let Some(group) = self.group.stopped_by(&[Signal::TTIN, Signal::TTOU])
            && self.error.is_none()
            && !self.shutdown.has_terminated()
        {
            match self.terminal.lend(group) {
                Lending::Retry => self.group.signal(Signal::CONT),
                Lending::NoTerminal => {}
                Lending::Impossible => {
                    self.error = Some(LaunchError::NoTerminal);
                    self.shutdown.terminate_by(Instant::now());
                }
            }
        }
    }

    fn forward(&mut self, signal: Signal) {
        if !self.forwarded.contains(&signal) {
            self.forwarded.push(signal);
        }
        self.group.signal(signal);
        if ENDING.contains(&signal) {
            // A stopped rank would not act on it.
            self.group.signal(Signal::CONT);
        }
    }

    /// Stops the ranks and the launcher, and resumes the ranks once the launcher is resumed.
    fn suspend(&mut self) -> io::Result<()> {
        self.terminal.take_back();
        self.group.signal(Signal::TSTP);
        signal_hook::low_level::raise(Signal::STOP.as_raw())?;
        self.group.signal(Signal::CONT);
        Ok(())
    }

    /// Called once no later exit can turn out to be an earlier failure.
    fn report_first(&mut self) {
        let Some(first) = self.blame.first() else { return };
        if mem::replace(&mut self.reported, true) {
            return;
        }
        if !self.keep_going || first.forwarded {
            self.output.say(first);
        } else if self.blame.count() > 1 {
            self.output.say(format_args!("rank {} failed first", first.rank));
        }
    }
}

impl Drop for Supervisor {
    fn drop(&mut self) {
        self.terminal.take_back();
    }
}

fn time_until(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}
