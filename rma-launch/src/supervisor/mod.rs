//! Runs a job: one thread that sleeps until a rank, a signal or a deadline needs it.

mod blame;
mod events;
mod exchange;
mod group;
mod links;
mod shutdown;
mod signals;
mod spawn;

use std::time::{Duration, Instant};
use std::{io, mem};

use rustix::io::Errno;
use rustix::process::Signal;

use self::blame::{Blame, Exit, Failure};
use self::events::{Events, Source};
use self::group::Group;
use self::links::{Links, News};
use self::shutdown::{Shutdown, Step};
use self::signals::Signals;
use crate::error::During;
use crate::stdio::{self, Output, Pipes};
use crate::{Job, LaunchError};

const ACTION: &str = "supervise the ranks";
const ENDING: [Signal; 4] = [Signal::HUP, Signal::INT, Signal::QUIT, Signal::TERM];
/// How long a launcher that was told to end waits for a reader to take the last output.
const TIME_TO_DRAIN: Duration = Duration::from_secs(2);

struct Supervisor {
    // Dropped first, so that on an error the ranks die before they can complain of closed sockets.
    group: Group,
    links: Links,
    output: Output,
    events: Events,
    signals: Signals,
    blame: Blame,
    shutdown: Shutdown,
    keep_going: bool,
    /// The signals sent to the ranks on behalf of whoever signalled the launcher.
    forwarded: Vec<Signal>,
    reported: bool,
}

pub fn run(job: &Job) -> Result<u8, LaunchError> {
    let mut supervisor = Supervisor::start(job)?;
    while supervisor.group.is_running() {
        supervisor.turn().during(ACTION)?;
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
        let mut pipes = Pipes::new();
        let mut group = Group::new(group::SHELL).during(ACTION)?;
        for rank in 0..job.ranks {
            let door = links.add(&events).during(ACTION)?;
            let stdin = stdio::input_for(rank).during(ACTION)?;
            let [stdout, stderr] = pipes.add().during(ACTION)?;
            spawn::rank(job, rank, door, [stdin, stdout, stderr], &mut group)?;
        }
        let output = pipes.relay().during(ACTION)?;
        events.add(&output, Source::Other).during(ACTION)?;
        Ok(Self {
            group,
            links,
            output,
            events,
            signals,
            blame: Blame::new(job.ranks),
            shutdown: Shutdown::default(),
            keep_going: job.keep_going,
            forwarded: vec![],
            reported: false,
        })
    }

    fn turn(&mut self) -> io::Result<()> {
        self.blame.next_round();
        self.serve(self.shutdown.deadline())?;
        for signal in self.signals.take() {
            match signal {
                Signal::CHILD => self.collect()?,
                Signal::TSTP => self.suspend()?,
                Signal::INT | Signal::TERM if !self.shutdown.on_interrupt(Instant::now()) => {}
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
                self.group.signal(Signal::TERM);
                self.group.signal(Signal::CONT);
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
        let forwarded = self.forwarded.iter().any(|signal| exit == Exit::Killed(signal.as_raw()));
        let failure = Failure { rank, exit, forwarded };
        self.blame.on_failure(failure);
        if !self.keep_going {
            self.shutdown.on_failure(Instant::now());
        } else if !forwarded {
            self.output.say(failure);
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

    fn finish(mut self) -> Result<u8, LaunchError> {
        self.group.end();
        self.report_first();
        let cut_short = self.drain().during(ACTION)?;
        if let Some(first) = self.blame.first() {
            return Ok(first.exit.status());
        }
        let killed_by = |signal: Signal| Ok(Exit::Killed(signal.as_raw()).status());
        match (self.output.error(), cut_short) {
            (Some(Errno::PIPE), _) if self.shutdown.has_terminated() => killed_by(Signal::PIPE),
            (Some(Errno::PIPE) | None, None) => Ok(0),
            (Some(Errno::PIPE) | None, Some(signal)) => killed_by(signal),
            (Some(errno), _) => Err(errno).during("write the output of the ranks"),
        }
    }

    /// Waits for the last output to be written; gives the signal that made it give up, if any.
    fn drain(&mut self) -> io::Result<Option<Signal>> {
        self.output.finish();
        let mut ending = None;
        let mut received = mem::take(&mut self.forwarded);
        loop {
            received.extend(self.signals.take());
            for signal in received.drain(..) {
                if ENDING.contains(&signal) {
                    ending.get_or_insert((signal, Instant::now() + TIME_TO_DRAIN));
                }
            }
            self.output.update();
            match ending {
                _ if self.output.is_finished() => return Ok(None),
                Some((signal, deadline)) if deadline <= Instant::now() => return Ok(Some(signal)),
                _ => self.events.wait(time_until(ending.map(|(_, deadline)| deadline)))?,
            };
        }
    }
}

fn time_until(deadline: Option<Instant>) -> Option<Duration> {
    deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))
}
