//! Only an explicit end is a clean end. What a drop or a panic cuts short is an error at the other side.

use futures::{SinkExt, join, try_join};
use rma_async::window::{Locks, NoEpochs, Pscw, Window};
use rma_async::{PipeReader, PipeWriter};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::support::*;

promises! {
    a_pipe_ends_cleanly_only_if_it_is_closed([1, 2]);
    a_writer_cannot_close_on_a_reader_that_has_not_read_all([2]);
    a_closed_pipe_keeps_its_oversized_messages_when_the_writer_dies([2]);
    a_close_waits_for_the_reader_if_a_message_is_over_the_quota([2]);
a_dropped_access_fails_its_targets([2]);
    a_panic_poisons_the_lock_that_it_drops([2]);
    a_panic_fails_the_others_free_of_its_window([2]);
}

async fn pipe(worlds: &[World]) -> Result<(PipeWriter<u8>, PipeReader<u8>)> {
    let (to, from) = ends(worlds)?;
    let reader = from.pipe_reader("p", 128)?;
    Ok((to.pipe_writer("p").await?, reader))
}

async fn a_pipe_ends_cleanly_only_if_it_is_closed(worlds: Vec<World>) -> Result<()> {
    for way in 0..6 {
        let (mut writer, mut reader) = pipe(&worlds).await?;
        PipeWriter::send(&mut writer, [7; 100]).await?;
        match way {
            0 => drop(writer),
            1 => drop_in_a_panic(writer),
            // The sink holds an item that the pipe has no room for.
            2 => writer.feed([8; 100]).await.map(|()| drop(writer))?,
            3 => PipeWriter::close(writer).await?,
            4 => SinkExt::<[u8; 1]>::close(&mut writer).await?,
            _ => writer.shutdown().await.unwrap(),
        }
        let mut bytes = Vec::new();
        let end = reader.read_to_end(&mut bytes).await.err().map(|error| error.kind());
        assert_eq!(
            (bytes, end),
            (vec![7; 100], (way < 3).then_some(std::io::ErrorKind::BrokenPipe))
        );
        if way < 3 {
            blames(reader.recv().await, ErrorKind::BrokenPipe, 0);
        }
    }
    close(worlds).await
}

async fn a_writer_cannot_close_on_a_reader_that_has_not_read_all(worlds: Vec<World>) -> Result<()> {
    for read in [0, 5, 10, 20] {
        let (mut writer, mut reader) = pipe(&worlds).await?;
        for _ in 0..2 {
            PipeWriter::send(&mut writer, [7; 10]).await?;
        }
        reader.read_exact(&mut vec![0; read]).await.unwrap();
        drop(reader);
        match read {
            20 => PipeWriter::close(writer).await?,
            _ => blames(PipeWriter::close(writer).await, ErrorKind::BrokenPipe, 1),
        }
    }
    let (mut writer, _reader) = pipe(&worlds).await?;
    PipeWriter::send(&mut writer, [7]).await?;
    worlds[1].clone().abort();
    blames(ends(&worlds)?.0.closed().await, ErrorKind::PeerLost, 1);
    blames(PipeWriter::flush(&mut writer).await, ErrorKind::PeerLost, 1);
    blames(PipeWriter::close(writer).await, ErrorKind::PeerLost, 1);
    Ok(())
}

async fn a_closed_pipe_keeps_its_oversized_messages_when_the_writer_dies(
    worlds: Vec<World>,
) -> Result<()> {
    let (mut writer, mut reader) = pipe(&worlds).await?;
    for len in [ANNOUNCED, LARGE] {
        writer.send(pattern(len, 1)).await?;
    }
    writer.close().await?;
    worlds[0].clone().abort();
    fails(worlds[1].peer(0)?.closed().await, ErrorKind::PeerLost);
    for len in [ANNOUNCED, LARGE] {
        assert_pattern(&reader.recv().await?.unwrap(), len, 1);
    }
    assert!(reader.recv().await?.is_none());
    Ok(())
}

async fn a_close_waits_for_the_reader_if_a_message_is_over_the_quota(
    worlds: Vec<World>,
) -> Result<()> {
    worlds[1].peer(0)?.set_quota(LARGE - 1);
    for reads in [true, false] {
        let (mut writer, mut reader) = pipe(&worlds).await?;
        writer.send(pattern(LARGE, 1)).await?;
        let mut closing = Box::pin(writer.close());
        assert_pending(&mut closing).await;
        if reads {
            assert_pattern(&reader.recv().await?.unwrap(), LARGE, 1);
            closing.await?;
        } else {
            drop(reader);
            fails(closing.await, ErrorKind::BrokenPipe);
        }
    }
    close(worlds).await
}

async fn a_dropped_access_fails_its_targets(worlds: Vec<World>) -> Result<()> {
    for (panics, awaits) in [(false, false), (false, true), (true, false), (true, true)] {
        let allocate = |rank: usize| Window::<u8, Pscw>::allocate(&worlds[rank], 2);
        let (ours, theirs) = try_join!(allocate(0), allocate(1))?;
        let exposure = theirs.post([0]).await?;
        // A start that has given nothing has taken nothing.
        drop_in_a_panic(ours.start([1]));
        let access = ours.start([1]).await?;
        let half = access.target(1).await?.put_value(0, 7);
        if awaits {
            half.await?
        } else {
            drop(half)
        }
        if panics {
            drop_in_a_panic(access)
        } else {
            drop(access)
        }
        blames(exposure.wait().await, ErrorKind::PeerFailed, 0);
        // Its put may have come too late for the window.
        _ = worlds[0].flush().await;
    }
    close(worlds).await
}

async fn a_panic_poisons_the_lock_that_it_drops(worlds: Vec<World>) -> Result<()> {
    for way in 0..6 {
        let allocate = |rank: usize| Window::<u8, Locks>::allocate(&worlds[rank], 2);
        let (ours, theirs) = try_join!(allocate(0), allocate(1))?;
        // The first three ways differ in how the lock is taken. Neither drop here poisons it.
        for _ in 0..way {
            drop(ours.lock(1).await?);
        }
        if way > 0 {
            drop_in_a_panic(ours.lock(1));
        }
        match way {
            0..3 => {
                let lock = ours.lock(1).await?;
                drop(lock.put_value(0, 1));
                drop_in_a_panic(lock)
            }
            3 => drop_in_a_panic(ours.lock_shared(1).await?),
            4 => drop_in_a_panic(ours.lock_all().await?),
            _ => drop_in_a_panic(theirs.lock_local().await?),
        }
        for next in [theirs.lock(1), ours.lock(1)] {
            blames(next.await, ErrorKind::Poisoned, usize::from(way == 5));
        }
        try_join!(ours.free(), theirs.free())?;
    }
    close(worlds).await
}

async fn a_panic_fails_the_others_free_of_its_window(worlds: Vec<World>) -> Result<()> {
    let allocate = |rank: usize| Window::<u8, NoEpochs>::allocate(&worlds[rank], 2);
    let (ours, theirs) = try_join!(allocate(0), allocate(1))?;
    let ((), freed) = join!(async { drop_in_a_panic(ours) }, theirs.free());
    blames(freed, ErrorKind::PeerFailed, 0);
    close(worlds).await
}
