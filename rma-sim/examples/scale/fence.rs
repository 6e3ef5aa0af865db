//! One fence of all ranks.

use std::sync::Arc;

use rma_core::Rank;
use rma_core::collective::{Context, Intent, Next, SyncKind, Unread};
use rma_core::group::Group;
use rma_core::wire::Frame;

use crate::job::{Cost, Network, WINDOW, heaviest};

/// Tells whether the fence has ended for `rank`.
fn advance(rank: Rank, context: &mut Context, network: &mut Network) -> bool {
    loop {
        match context.next_action() {
            Some(Next::Write(partner)) => {
                let (header, _) = context.header(partner).expect("it is due");
                network.send(rank, partner, header.into());
                context.on_sent(partner);
            }
            Some(Next::Hear(at)) => {
                let Unread { from, header, .. } = context.take_unread(at);
                context.on_header(from, header, &[]).expect("it is due");
            }
            Some(Next::End) => return context.take_result().is_ok(),
            Some(_) => panic!("a fence has no data, and nobody is lost"),
            None => return false,
        }
    }
}

pub fn cost(ranks: Rank) -> Cost {
    let new = |rank| Context::new(WINDOW, Arc::new(Group::whole(rank, ranks)));
    let (mut contexts, mut network): (Vec<_>, _) =
        ((0..ranks).map(new).collect(), Network::new(ranks));
    let mut passed = 0;
    for (rank, context) in (0..).zip(&mut contexts) {
        context.begin(Intent::sync(SyncKind::Fence), Ok(Vec::new()));
        assert!(!advance(rank, context, &mut network));
    }
    while let Some((from, to, Frame::CollectiveHeader(header))) = network.deliver() {
        let context = &mut contexts[to as usize];
        context.on_header(from, header, &[]).expect("it is in step");
        passed += Rank::from(advance(to, context, &mut network));
    }
    assert_eq!(passed, ranks);
    Cost { messages: network.take_most_sent(), bytes: heaviest(contexts) }
}
