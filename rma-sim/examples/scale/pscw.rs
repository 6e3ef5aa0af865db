//! Every rank has an epoch with its neighbours in a three-dimensional stencil.

use rma_core::Rank;
use rma_core::fault::Fault;
use rma_core::window::{Directory, Event, Events, Pscw};
use rma_core::wire::{Descriptor, Found, Frame};

use crate::job::{Cost, Network, WINDOW, heaviest};

pub const NEIGHBOURS: usize = 6;

struct State {
    directory: Directory<Descriptor>,
    pscw: Pscw,
}

fn neighbours(rank: Rank, ranks: Rank) -> [Rank; NEIGHBOURS] {
    let side = f64::from(ranks).cbrt().round() as Rank;
    let strides = [1, side, side * side, ranks - 1, ranks - side, ranks - side * side];
    let mut neighbours = strides.map(|stride| (rank + stride) % ranks);
    neighbours.sort_unstable();
    neighbours
}

/// Completes as soon as it has started, and tells whether the wait has ended.
fn react(rank: Rank, pscw: &mut Pscw, events: &mut Events, network: &mut Network) -> bool {
    let mut has_waited = false;
    while let Some(event) = network.relay(rank, events) {
        match event {
            Event::Started(_, Ok(targets)) => {
                pscw.complete(targets, |_| Fault::default(), |to, done| events.send(to, done));
                pscw.wait(0, events);
            }
            Event::Waited(_, Ok(())) => has_waited = true,
            _ => panic!("nothing fails"),
        }
    }
    has_waited
}

fn epoch(states: &mut [State], network: &mut Network) {
    let (ranks, mut events, mut ended) = (states.len() as Rank, Events::default(), 0);
    for (rank, State { directory, pscw }) in (0..).zip(&mut *states) {
        let group = neighbours(rank, ranks);
        for &origin in group.iter().filter(|&&origin| pscw.let_in(origin)) {
            events.send(origin, rma_core::wire::Post { window: WINDOW, ..Default::default() });
        }
        group.iter().for_each(|&target| directory.seek(target, None, &mut events));
        pscw.start(0, &group, &mut events);
        assert!(!react(rank, pscw, &mut events, network));
    }
    while let Some((from, to, frame)) = network.deliver() {
        let State { directory, pscw } = &mut states[to as usize];
        match frame {
            Frame::Seek(_) => {
                pscw.on_interest(from, &mut events);
                network.send(to, from, Found { window: WINDOW, ..Found::default() }.into());
            }
            Frame::Found(found) => directory.on_answer(from, Ok(found.region), &mut events),
            Frame::Post(post) => pscw.on_post(from, post, &mut events).expect("it posts once"),
            Frame::Complete(done) => {
                pscw.on_complete(from, done, &mut events).expect("it is inside")
            }
            _ => panic!("nobody leaves"),
        }
        ended += Rank::from(react(to, pscw, &mut events, network));
    }
    assert_eq!(ended, ranks);
}

/// That of the second epoch. The first also looks each neighbour up.
pub fn cost(ranks: Rank) -> Cost {
    let new = |_| State { directory: Directory::new(WINDOW), pscw: Pscw::new(WINDOW) };
    let (mut states, mut network): (Vec<_>, _) =
        ((0..ranks).map(new).collect(), Network::new(ranks));
    epoch(&mut states, &mut network);
    assert_eq!(network.take_most_sent(), 4 * NEIGHBOURS);
    epoch(&mut states, &mut network);
    Cost { messages: network.take_most_sent(), bytes: heaviest(states) }
}
