use super::*;
use crate::collective::Rite;
use crate::error::{ErrorKind, lost};

fn circles(size: Rank) -> Vec<Circle> {
    (0..size).map(|rank| Circle::new(7, Arc::new(Group::whole(rank, size)))).collect()
}

/// Takes every step that there is, and gives the ranks whose collective has ended.
fn run(circles: &mut [Circle]) -> Vec<(usize, Result<()>)> {
    let mut ended = Vec::new();
    while let Some((at, step)) =
        circles.iter_mut().enumerate().find_map(|(at, circle)| Some((at, circle.next_step()?)))
    {
        match step {
            Step::Write(to) => {
                let (letter, _) = circles[at].letter(to).unwrap();
                circles[at].on_sent();
                circles[to as usize].on_letter(at as Rank, letter, &[]).unwrap();
            }
            Step::Tell(to) => {
                let news = circles[at].news();
                circles[to as usize].on_broken(at as Rank, news)
            }
            Step::End => ended.push((at, circles[at].take_result())),
            Step::Exchange => panic!("a rite has no data"),
        }
    }
    ended
}

fn enter(circles: &mut [Circle], rite: Rite) {
    circles.iter_mut().for_each(|circle| circle.begin(Call::rite(rite), None));
}

fn kinds(ended: Vec<(usize, Result<()>)>) -> Vec<Option<ErrorKind>> {
    ended.into_iter().map(|(_, result)| result.err().map(|error| error.kind())).collect()
}

#[test]
fn nobody_passes_until_the_last_rank_enters_and_then_all_do() {
    for size in 1..40 {
        let mut all = circles(size);
        enter(&mut all[1..], Rite::Barrier);
        assert!(run(&mut all).is_empty());
        enter(&mut all[..1], Rite::Barrier);
        assert_eq!(kinds(run(&mut all)), vec![None; size as usize]);
    }
}

#[test]
fn one_dissenter_fails_all_and_the_next_collective_succeeds() {
    for (size, odd) in (2..20).flat_map(|size| (0..size).map(move |odd| (size, odd))) {
        let mut all = circles(size as Rank);
        enter(&mut all, Rite::Fence);
        enter(&mut all[odd..=odd], Rite::ReadOnlyFence);
        assert_eq!(kinds(run(&mut all)), vec![Some(ErrorKind::Mismatch); size]);
        enter(&mut all, Rite::Fence);
        assert_eq!(kinds(run(&mut all)), vec![None; size]);
    }
}

#[test]
fn a_loss_that_one_idle_rank_knows_of_reaches_all_who_enter() {
    for (size, witness) in (2..20).flat_map(|size| (0..size).map(move |at| (size, at))) {
        let mut all = circles(size as Rank);
        all[witness].obstruct(0, lost(99, "it died"));
        enter(&mut all[..witness], Rite::Barrier);
        enter(&mut all[witness + 1..], Rite::Barrier);
        let ended = run(&mut all);
        assert_eq!(ended.len(), size - 1);
        assert!(ended.into_iter().all(|(_, result)| result.unwrap_err().rank() == Some(99)));
    }
}

#[test]
fn a_partner_that_runs_ahead_is_refused() {
    let mut circle = circles(2).remove(0);
    let outcomes = [(); 3].map(|()| circle.on_letter(1, Letter::default(), &[]).is_ok());
    assert_eq!(outcomes, [true, true, false]);
}
