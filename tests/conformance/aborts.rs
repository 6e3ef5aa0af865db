//! `Operation::cancel`, which cuts an operation short and gives its buffer back, and `is_finished`.

use crate::support::*;

promises! {
    a_cancelled_transfer_moves_nothing_after_it_resolves([1, 2]);
    a_cancelled_message_is_never_received([1, 2]);
    a_message_that_is_cancelled_in_its_read_fails_on_both_sides_or_on_neither([2]);
    a_cancelled_receive_loses_no_message([2]);
    asking_whether_a_transfer_has_finished_takes_no_result([2]);
}

async fn a_cancelled_transfer_moves_nothing_after_it_resolves(worlds: Vec<World>) -> Result<()> {
    let cases = [0, 8, 20_000, 8 * MIB].into_iter().flat_map(|len| [(len, 0), (len, 2)]);
    for (len, polls) in cases {
        let (region, remote) = share_zeros::<u8>(&worlds, len).await?;
        let mut put = remote.put_notify(0, patterned(&worlds[0], len, 1)?, len as u64);
        let result = match poll_times(&mut put, polls).await {
            Some(result) => result,
            None => put.cancel().await,
        };
        let is_done = result.is_ok();
        let buffer = result.unwrap_or_else(|failed| {
            assert_eq!(failed.error().kind(), ErrorKind::Cancelled);
            failed.into_buffer().expect("the buffer comes back")
        });
        assert_pattern(&buffer, len, 1);
        let seen = region.get_vec(0, len).await?;
        assert!(!is_done || seen == *buffer);

        let get = remote.get(0, buffer).cancel().await;
        assert_eq!(get.or_else(|failed| failed.into_buffer().ok_or(())).unwrap().len(), len);
        remote.flush().await?;
        barrier(&worlds).await?;
        assert!(*region.revoke().await? == seen, "a byte has landed after the cancel");
        let mut notified = ends(&worlds)?.1.notified(len as u64);
        if is_done { notified.await.map(drop)? } else { assert_pending(&mut notified).await }
    }
    close(worlds).await
}

async fn a_cancelled_message_is_never_received(worlds: Vec<World>) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    // The close does not report this.
    drop(to.send(2, patterned(&worlds[0], ANNOUNCED, 0)?).cancel());
    for has_arrived in [false, true] {
        let sends =
            [0, 1, 2].map(|salt| to.send(1, patterned(&worlds[0], ANNOUNCED, salt).unwrap()));
        if has_arrived {
            barrier(&worlds).await?;
        }
        let [first, second, third] = sends;
        let failed = second.cancel().await.unwrap_err();
        assert_eq!(failed.error().kind(), ErrorKind::Cancelled);
        assert_pattern(&failed.into_buffer().unwrap(), ANNOUNCED, 1);
        for (send, salt) in [(first, 0), (third, 2)] {
            assert_pattern(&from.recv::<u8>(1).await?, ANNOUNCED, salt);
            send.await?;
        }
    }
    close(worlds).await
}

async fn a_message_that_is_cancelled_in_its_read_fails_on_both_sides_or_on_neither(
    worlds: Vec<World>,
) -> Result<()> {
    let ((to, from), len) = (ends(&worlds)?, 8 * MIB);
    let receive = from.recv_into(1, worlds[1].buf::<u8>(len)?);
    barrier(&worlds).await?;
    match futures::join!(to.send(1, patterned(&worlds[0], len, 1)?).cancel(), receive) {
        (Ok(_), received) => assert_pattern(&received?, len, 1),
        (Err(sent), received) => {
            assert_eq!(sent.error().kind(), ErrorKind::Cancelled);
            assert_pattern(&sent.into_buffer().unwrap(), len, 1);
            blames(received, ErrorKind::Cancelled, 0);
        }
    }
    close(worlds).await
}

async fn a_cancelled_receive_loses_no_message(worlds: Vec<World>) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    let failed = from.recv_into(1, patterned(&worlds[1], LARGE, 0)?).cancel().await.unwrap_err();
    assert_eq!(failed.error().kind(), ErrorKind::Cancelled);
    let buffer = failed.into_buffer().unwrap();
    assert_pattern(&buffer, LARGE, 0);

    let send = to.send(1, patterned(&worlds[0], LARGE, 1)?);
    to.send_value(2, 0u8).await?;
    from.recv_value::<u8>(2).await?;
    assert_pattern(&from.recv_into(1, buffer).cancel().await?, LARGE, 1);
    send.await?;
    close(worlds).await
}

async fn asking_whether_a_transfer_has_finished_takes_no_result(worlds: Vec<World>) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    let send = to.send(1, patterned(&worlds[0], ANNOUNCED, 1)?);
    barrier(&worlds).await?;
    assert!(!send.is_finished());
    from.recv::<u8>(1).await?;
    while !send.is_finished() {
        step(&worlds).await;
    }
    assert_pattern(&send.await?, ANNOUNCED, 1);

    let (_region, remote) = share_zeros::<u8>(&worlds, 1).await?;
    let put = remote.put(0, patterned(&worlds[0], 2, 1)?);
    assert!(put.is_finished());
    drop(put);
    assert_eq!(remote.flush().await.unwrap_err().kind(), ErrorKind::OutOfBounds);
    close(worlds).await
}
