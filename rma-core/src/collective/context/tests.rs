use super::*;
use crate::collective::SyncKind;
use crate::error::{ErrorKind, lost};

fn contexts(size: Rank) -> Vec<Context> {
    (0..size).map(|rank| Context::new(7, Arc::new(Group::whole(rank, size)))).collect()
}

/// Takes every step that there is, and gives the ranks whose collective has ended.
fn run(contexts: &mut [Context]) -> Vec<(usize, Result<()>)> {
    let mut ended = Vec::new();
    while let Some((at, step)) =
        contexts.iter_mut().enumerate().find_map(|(at, context)| Some((at, context.next_action()?)))
    {
        match step {
            Next::Write(to) => {
                let (header, _) = contexts[at].header(to).unwrap();
                contexts[at].on_sent(to);
                contexts[to as usize].on_header(at as Rank, header, &[]).unwrap();
            }
            Next::Tell(to) => {
                let news = contexts[at].news();
                contexts[to as usize].on_broken(at as Rank, news)
            }
            Next::End => ended.push((at, contexts[at].take_result())),
            Next::Hear(index) => {
                let Unread { from, header, .. } = contexts[at].take_unread(index);
                contexts[at].on_header(from, header, &[]).unwrap();
            }
            Next::Local | Next::Decline(..) => panic!("a barrier has no data"),
        }
    }
    ended
}

fn enter(contexts: &mut [Context], kind: SyncKind) {
    contexts.iter_mut().for_each(|context| context.begin(Intent::sync(kind), Ok(Vec::new())));
}

fn kinds(ended: Vec<(usize, Result<()>)>) -> Vec<Option<ErrorKind>> {
    ended.into_iter().map(|(_, result)| result.err().map(|error| error.kind())).collect()
}

#[test]
fn nobody_passes_until_the_last_rank_enters_and_then_all_do() {
    for size in 1..40 {
        let mut all = contexts(size);
        enter(&mut all[1..], SyncKind::Barrier);
        assert!(run(&mut all).is_empty());
        enter(&mut all[..1], SyncKind::Barrier);
        assert_eq!(kinds(run(&mut all)), vec![None; size as usize]);
    }
}

#[test]
fn one_dissenter_fails_all_and_the_next_collective_succeeds() {
    for (size, odd) in (2..20).flat_map(|size| (0..size).map(move |odd| (size, odd))) {
        let mut all = contexts(size as Rank);
        enter(&mut all, SyncKind::Fence);
        enter(&mut all[odd..=odd], SyncKind::ReadOnlyFence);
        assert_eq!(kinds(run(&mut all)), vec![Some(ErrorKind::Mismatch); size]);
        enter(&mut all, SyncKind::Fence);
        assert_eq!(kinds(run(&mut all)), vec![None; size]);
    }
}

#[test]
fn a_loss_that_one_idle_rank_knows_of_reaches_all_who_enter() {
    for (size, witness) in (2..20).flat_map(|size| (0..size).map(move |at| (size, at))) {
        let mut all = contexts(size as Rank);
        all[witness].obstruct(0, lost(99, "it died"));
        enter(&mut all[..witness], SyncKind::Barrier);
        enter(&mut all[witness + 1..], SyncKind::Barrier);
        let ended = run(&mut all);
        assert_eq!(ended.len(), size - 1);
        assert!(ended.into_iter().all(|(_, result)| result.unwrap_err().rank() == Some(99)));
    }
}

#[test]
fn a_partner_that_runs_ahead_is_refused() {
    let mut context = contexts(2).remove(0);
    let outcomes = [(); 3].map(|()| context.on_header(1, CollectiveHeader::default(), &[]).is_ok());
    assert_eq!(outcomes, [true, true, false]);
}
