//! One fence of all ranks.

use std::sync::Arc;

use rma_core::Rank;
use rma_core::circle::{Circle, Step};
use rma_core::collective::{Call, Rite};
use rma_core::group::Group;
use rma_core::wire::Frame;

use crate::job::{Cost, Network, WINDOW, heaviest};

/// Tells whether the fence has ended for `rank`.
fn advance(rank: Rank, circle: &mut Circle, network: &mut Network) -> bool {
    loop {
        match circle.next_step() {
            Some(Step::Write(partner)) => {
                let (letter, _) = circle.letter(partner).expect("it is due");
                network.send(rank, partner, letter.into());
                circle.on_sent();
            }
            Some(Step::End) => return circle.take_result().is_ok(),
            Some(_) => panic!("a fence has no data, and nobody is lost"),
            None => return false,
        }
    }
}

pub fn cost(ranks: Rank) -> Cost {
    let new = |rank| Circle::new(WINDOW, Arc::new(Group::whole(rank, ranks)));
    let (mut circles, mut network): (Vec<_>, _) =
        ((0..ranks).map(new).collect(), Network::new(ranks));
    let mut passed = 0;
    for (rank, circle) in (0..).zip(&mut circles) {
        circle.begin(Call::rite(Rite::Fence), None);
        assert!(!advance(rank, circle, &mut network));
    }
    while let Some((from, to, Frame::Letter(letter))) = network.deliver() {
        let circle = &mut circles[to as usize];
        circle.on_letter(from, letter, &[]).expect("it is in step");
        passed += Rank::from(advance(to, circle, &mut network));
    }
    assert_eq!(passed, ranks);
    Cost { messages: network.take_most_sent(), bytes: heaviest(circles) }
}
