//! Atomics.

use futures::executor::block_on;
use futures::future::try_join_all;

use crate::support::*;

promises! {
    every_atomic_works_on_every_integer([1, 2]);
    every_atomic_works_on_both_floats([1, 2]);
    all_ranks_and_the_owner_draw_distinct_tickets([4]);
    threads_lose_no_update_of_one_counter([3]);
}

/// Applies each `method(operand) => new value` to the middle of three words.
macro_rules! check {
    ($worlds:expr, $word:ty, $($method:ident($operand:expr) => $new:expr),*) => {{
        let (region, remote) = share_zeros::<$word>($worlds, 3).await?;
        let [zero, one, two] = [0u8, 1, 2].map(<$word>::from);
        remote.store(1, one).await?;
        assert_eq!(remote.compare_exchange(1, two, zero).await?, Err(one));
        assert_eq!(remote.compare_exchange(1, one, two).await?, Ok(one));
        let mut value = two;
        $(
            assert_eq!(remote.$method(1, $operand).await?, value, stringify!($method));
            value = $new;
            assert_eq!(remote.load(1).await?, value, stringify!($method));
        )*
        assert_eq!(remote.compare_exchange(1, value, one).await?, Ok(value));
        assert_eq!(*region.revoke().await?, [zero, one, zero]);
    }};
}

async fn every_atomic_works_on_every_integer(worlds: Vec<World>) -> Result<()> {
    macro_rules! integers {
        ($($word:ty),*) => {$(check!(&worlds, $word,
            swap(<$word>::MAX) => <$word>::MAX,
            fetch_add(1) => <$word>::MIN,
            fetch_max(12) => 12,
            fetch_max(3) => 12,
            fetch_and(10) => 8,
            fetch_or(9) => 9,
            fetch_xor(3) => 10,
            fetch_min(11) => 10,
            fetch_min(!0) => <$word>::min(10, !0),
            fetch_max(!1) => <$word>::max(<$word>::min(10, !0), !1)
        );)*};
    }
    integers!(u32, i32, u64, i64, usize, isize);
    close(worlds).await
}

async fn every_atomic_works_on_both_floats(worlds: Vec<World>) -> Result<()> {
    macro_rules! floats {
        ($($word:ty),*) => {$(check!(&worlds, $word,
            swap(1.5) => 1.5,
            fetch_add(-4.0) => -2.5,
            fetch_min(-1.0) => -2.5,
            fetch_min(-3.0) => -3.0,
            fetch_max(-4.0) => -3.0,
            fetch_max(0.25) => 0.25,
            fetch_min(<$word>::NAN) => 0.25,
            fetch_max(<$word>::NAN) => 0.25
        );)*};
    }
    floats!(f32, f64);
    close(worlds).await
}

async fn all_ranks_and_the_owner_draw_distinct_tickets(worlds: Vec<World>) -> Result<()> {
    let region = worlds[0].expose(worlds[0].buf::<u64>(1)?)?;
    let remotes = everyone(&worlds, &region).await?;
    // More from each rank than it has credit for requests.
    let draws = remotes.iter().cycle().take(5 * 1100).map(|remote| remote.fetch_add(0, 1));
    let mut tickets = Vec::new();
    for draw in draws.collect::<Vec<_>>() {
        tickets.push(draw.await?);
    }
    tickets.sort_unstable();
    assert!(tickets.into_iter().eq(0..5 * 1100));
    close(worlds).await
}

async fn threads_lose_no_update_of_one_counter(worlds: Vec<World>) -> Result<()> {
    let region = worlds[0].expose(worlds[0].buf::<f64>(1)?)?;
    let threads = everyone(&worlds, &region).await?.into_iter().map(|remote| {
        std::thread::spawn(move || {
            block_on(try_join_all((0..500).map(|_| remote.fetch_add(0, 1.0))))
        })
    });
    for thread in threads.collect::<Vec<_>>() {
        thread.join().unwrap()?;
    }
    assert_eq!(region.load(0).await?, 2000.0);
    close(worlds).await
}
