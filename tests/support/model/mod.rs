//! A seeded random program with cancellations, checked against a model.
//!
//! The program is a list of steps that every party knows. Each plays its own part of each step in turn,
//! and waits for no other but those of that step. What it must observe follows from the list alone.
#![allow(dead_code, reason = "each test binary uses a part")]

mod answer;
mod mishaps;
mod originate;
mod pools;
mod program;

use rma_async::window::{Locks, Window};
use rma_async::{
    Batch, Buf, Endpoint, Error, ErrorKind, Peer, PipeMessage, PipeReader, PipeWriter, Region,
    Remote, Result, World,
};

use pools::Pager;
pub use program::Program;
use program::{Action, PIPE, Step};

const NOTICE: u64 = 0;
const MESSAGE: u64 = 1;
const TOKEN: u64 = 2;
const SET_UP: u64 = 3;
const NEVER: u64 = 4;
const GIFT: u64 = 5;
const DONE: u64 = 6;

/// Who plays: the ranks of a world, or the two ends of a connection, of which this is that one.
pub enum Cast {
    World(World),
    Connection(Peer, usize),
}

/// One party's ways to another, and what it expects to find there.
struct Target {
    peer: Peer,
    share: Remote<u8>,
    model: Vec<u8>,
    counter: Remote<u64>,
    /// The counter is at least this.
    count: u64,
    /// It is never finished, so the last of what it holds is left to the close.
    batch: Batch,
    writer: Option<PipeWriter<u8>>,
    reader: Option<PipeReader<u8>>,
    /// A message of the pipe that is kept while later ones come, and its salt.
    held: Option<(PipeMessage<u8>, usize)>,
}

struct Player {
    cast: Cast,
    rank: usize,
    endpoint: Endpoint,
    shares: Region<Buf<u8>>,
    counter: Region<Buf<u64>>,
    /// Each part has two words, which are equal while nobody has it locked exclusively.
    window: Option<Window<u64, Locks>>,
    targets: Vec<Option<Target>>,
    pager: Pager,
}

/// Plays one party's part, calls `on_step` after each step, and closes. A wrong byte is a panic.
pub async fn play(cast: Cast, program: &Program, on_step: impl FnMut(usize)) -> Result<()> {
    let (rank, endpoint) = match &cast {
        Cast::World(world) => (world.rank(), world.endpoint().clone()),
        Cast::Connection(peer, end) => (*end, peer.endpoint()),
    };
    let shares = endpoint.expose(endpoint.buf(program.parties * program.share)?)?;
    let counter = endpoint.expose(endpoint.buf(1)?)?;
    let pager = Pager::new(&endpoint, program.page_len)?;
    let mut player =
        Player { cast, rank, endpoint, shares, counter, window: None, targets: Vec::new(), pager };
    // A failure leaves everything in place until it has closed, so that the others see nothing else.
    let outcome = player.run(program, on_step).await;
    if let Err(error) = &outcome {
        println!("party {rank} gives up: {error}");
    }
    let closed = match &player.cast {
        Cast::World(world) => world.clone().close().await,
        Cast::Connection(peer, _) => peer.close().await,
    };
    let outcome = outcome.and(closed);
    player.pager.audit(outcome.is_err()).await;
    outcome?;
    assert_eq!(*player.counter.revoke().await?, [program.count_at(rank, Step::adds)]);
    if let Some(window) = player.window {
        let locks = program.count_at(rank, |step| matches!(step.action, Action::Lock));
        assert_eq!(*window.free().await?, [locks; 2]);
    }
    Ok(())
}

/// Those that survive a death give up and close, which others may hear of first.
#[track_caller]
pub fn assert_follows_a_death(error: &Error) {
    use ErrorKind::{BrokenPipe, Closed, PeerFailed, PeerLost, Poisoned};
    assert!(
        matches!(error.kind(), PeerLost | Closed | Poisoned | BrokenPipe | PeerFailed),
        "{error}"
    );
}

impl Player {
    fn peer(&self, party: usize) -> Option<Peer> {
        match &self.cast {
            Cast::World(world) => world.peer(party).ok(),
            Cast::Connection(peer, end) => (party != *end).then(|| peer.clone()),
        }
    }

    fn target(&mut self, party: usize) -> &mut Target {
        self.targets[party].as_mut().unwrap()
    }

    async fn set_up(&mut self, program: &Program) -> Result<()> {
        if let Cast::World(world) = &self.cast {
            self.window = Some(Window::allocate(world, 2).await?);
        }
        for peer in (0..program.parties).filter_map(|party| self.peer(party)) {
            peer.send_value(SET_UP, self.shares.token()).await?;
            peer.send_value(SET_UP, self.counter.grant(&peer)?).await?;
        }
        for party in 0..program.parties {
            let Some(peer) = self.peer(party) else {
                self.targets.push(None);
                continue;
            };
            let shares = peer.attach(peer.recv_value(SET_UP).await?).await?;
            let reader = program.has_pipe(party, self.rank).then(|| peer.pipe_reader("pipe", PIPE));
            self.targets.push(Some(Target {
                share: shares.slice(self.rank * program.share..)?,
                model: vec![0; program.share],
                counter: peer.attach(peer.recv_value(SET_UP).await?).await?,
                count: 0,
                batch: peer.batch(),
                writer: None,
                reader: reader.transpose()?,
                held: None,
                peer,
            }));
        }
        Ok(())
    }

    async fn run(&mut self, program: &Program, mut on_step: impl FnMut(usize)) -> Result<()> {
        self.set_up(program).await?;
        for (salt, step) in program.steps.iter().enumerate() {
            self.play_mishap(step, salt).await?;
            self.play_pages(step, salt).await?;
            if step.from == self.rank {
                self.originate(step, salt).await?;
            }
            if step.to == self.rank {
                self.answer(step, salt).await?;
            }
            if let (Action::Barrier, Cast::World(world)) = (step.action, &self.cast) {
                world.barrier().await?;
            }
            on_step(salt);
        }
        for target in self.targets.iter().flatten() {
            let found = target.share.get_vec(0, program.share).await?;
            let wrong = found.iter().zip(&target.model).position(|(found, model)| found != model);
            assert_eq!(wrong.map(|at| (at, found[at])), None, "at rank {}", target.peer.rank());
        }
        // Closing a connection stops the other end too.
        if let Cast::Connection(peer, _) = &self.cast {
            peer.flush().await?;
            peer.send_value(SET_UP, 0u8).await?;
            peer.recv_value::<u8>(SET_UP).await?;
        }
        Ok(())
    }
}
