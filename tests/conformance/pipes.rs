//! Pipes.

use std::collections::VecDeque;

use futures::future::{try_join, try_join_all};
use futures::{FutureExt, SinkExt, StreamExt, TryStreamExt};
use proptest::collection::vec;
use proptest::prelude::{any, prop_oneof};
use rma_async::{PipeMessage, PipeReader, PipeWriter, Pod};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt};
use tokio_util::codec::{FramedRead, FramedWrite, LengthDelimitedCodec};

use crate::cases::{Cases, Trial};
use crate::harness::watch;
use crate::support::*;

promises! {
    messages_of_any_length_arrive_in_order_and_then_the_end([1, 2]);
    a_full_pipe_holds_its_writer_back_until_any_message_is_dropped([1, 2]);
    a_pipe_agrees_with_a_model([1, 2]);
    a_reservation_is_sent_only_as_far_as_it_is_committed([1, 2]);
    a_dropped_reader_breaks_the_pipe_and_frees_its_memory([1, 2]);
    ends_pair_up_by_name_and_in_order([1, 2]);
    what_cannot_be_opened_is_refused_with_the_cause([2], |b| b.heap_limit(MIB));
    a_lost_writer_is_an_error_after_its_messages([2]);
    a_lost_reader_fails_a_writer_that_waits([2]);
    what_is_written_before_closing_arrives_with_no_further_call([2]);
    cancelled_sends_and_receives_lose_and_repeat_nothing([2]);
    it_is_a_stream_and_a_sink([1, 2]);
    tokio_copies_through_it_and_codecs_work([1, 2]);
    a_pipe_that_never_pauses_lets_a_put_pass([2]);
}

async fn pipe<T: Pod>(worlds: &[World], capacity: usize) -> Result<(PipeWriter<T>, PipeReader<T>)> {
    let (to, from) = ends(worlds)?;
    let reader = from.pipe_reader("pipe", capacity)?;
    Ok((to.pipe_writer("pipe").await?, reader))
}

async fn next<T: Pod>(reader: &mut PipeReader<T>) -> Result<PipeMessage<T>> {
    Ok(reader.recv().await?.expect("the pipe has not ended"))
}

async fn messages_of_any_length_arrive_in_order_and_then_the_end(worlds: Vec<World>) -> Result<()> {
    let (mut writer, mut reader) = pipe::<u8>(&worlds, 100_000).await?;
    let capacity = writer.capacity();
    let lens = || sizes().chain(16_320..16_346).chain([capacity, capacity + 1, 0]).enumerate();
    let writing = async {
        for (salt, len) in lens() {
            writer.send(pattern(len, salt)).await?;
        }
        writer.close().await
    };
    let reading = async {
        for (salt, len) in lens() {
            let message = next(&mut reader).await?;
            assert_pattern(&message, len, salt);
            assert!(message.as_ptr().addr().is_multiple_of(64));
        }
        assert!(reader.recv().await?.is_none() && reader.recv().await?.is_none());
        Ok(())
    };
    try_join(writing, reading).await?;
    close(worlds).await
}

async fn a_full_pipe_holds_its_writer_back_until_any_message_is_dropped(
    worlds: Vec<World>,
) -> Result<()> {
    let ((mut writer, mut reader), mut held) = (pipe::<u64>(&worlds, 8 * 8).await?, Vec::new());
    for value in 0..40 {
        let mut send = writer.send([value; 8]).boxed();
        if held.len() == 8 {
            assert_pending(&mut send).await;
            // The first is never dropped.
            held.remove(1 + value as usize * 5 % 7);
        }
        send.await?;
        held.push((next(&mut reader).await?, value));
        held.iter().for_each(|(message, value)| assert_eq!(**message, [*value; 8]));
    }
    close(worlds).await
}

/// Whatever the reader holds, a message goes if and only if the documented count has room for it.
async fn a_pipe_agrees_with_a_model(worlds: Vec<World>) -> Result<()> {
    let mut cases = Cases::new(&worlds);
    for _ in 0..6 {
        let cells = cases.draw(prop_oneof![1usize..4, 4usize..40, 300usize..900]);
        let len = prop_oneof![3 => 0..130usize, 4 => 0..cells * 20, 1 => 0..cells * 150];
        let steps = cases.draw(vec((0u8..6, len, any::<u16>()), 80));
        let case = (cells, steps);
        let (trial, (mut writer, mut reader)) =
            (Trial(&case), pipe::<u8>(&worlds, cells * 64).await?);
        let cost = |len: usize| {
            Some(len.div_ceil(64).max(1)).filter(|&n| n <= cells).unwrap_or((cells / 2).max(1))
        };
        let (mut unread, mut held, mut used) = (VecDeque::new(), Vec::new(), 0);
        for (salt, &(action, len, pick)) in case.1.iter().enumerate() {
            if action < 3 && used + cost(len) > cells {
                assert!(poll_times(&mut writer.reserve(len).boxed(), 3).await.is_none());
            } else if action < 3 {
                if action == 0 {
                    let mut room = writer.reserve(len).await?;
                    room.copy_from_slice(&pattern(len, salt));
                    room.commit()?;
                } else {
                    writer.send(pattern(len, salt)).await?;
                }
                used += cost(len);
                unread.push_back((len, salt));
            }
            if let Some((len, salt)) = unread.pop_front_if(|_| pick % 3 > 0) {
                held.push((next(&mut reader).await?, len, salt));
            }
            if action >= 3 && !held.is_empty() {
                let (message, len, salt) = held.remove(usize::from(pick) % held.len());
                assert_pattern(&message, len, salt);
                used -= cost(len);
            }
        }
        writer.close().await?;
        for (len, salt) in unread {
            held.push((next(&mut reader).await?, len, salt));
        }
        assert!(reader.recv().await?.is_none());
        drop(reader);
        held.iter().for_each(|(message, len, salt)| assert_pattern(message, *len, *salt));
        trial.pass();
    }
    close(worlds).await
}

async fn a_reservation_is_sent_only_as_far_as_it_is_committed(worlds: Vec<World>) -> Result<()> {
    let (mut writer, mut reader) = pipe::<u32>(&worlds, 1000).await?;
    drop(patterned(&worlds[0], MIB, 0)?);
    assert!(writer.reserve(50_000).await?.iter().all(|&word| word == 0));
    for (reserved, kept) in [(10, 10), (1000, 3), (50_000, 900), (50_000, 20_000), (7, 0), (0, 5)] {
        writer.reserve(reserved).await?.fill(9);
        std::mem::forget(writer.reserve(reserved.min(1)).await?);
        let mut room = writer.reserve(reserved).await?;
        room.fill(reserved as u32);
        room.truncate(kept);
        room.commit()?;
        assert_eq!(*next(&mut reader).await?, vec![reserved as u32; kept.min(reserved)]);
    }
    fails(writer.reserve(usize::MAX).await, ErrorKind::OutOfMemory);
    close(worlds).await
}

async fn a_dropped_reader_breaks_the_pipe_and_frees_its_memory(worlds: Vec<World>) -> Result<()> {
    let (mut writer, mut reader) = pipe::<u8>(&worlds, 1024).await?;
    writer.send([1; 512]).await?;
    writer.send(pattern(LARGE, 0)).await?;
    let (kept, mut waiting) = (next(&mut reader).await?, writer.send([2]).boxed());
    assert_pending(&mut waiting).await;
    drop(reader);
    blames(waiting.await, ErrorKind::BrokenPipe, worlds.len() - 1);
    assert_eq!(writer.write_all(b"x").await.unwrap_err().kind(), std::io::ErrorKind::BrokenPipe);
    blames(writer.close().await, ErrorKind::BrokenPipe, worlds.len() - 1);
    assert_eq!(*kept, [1; 512]);
    drop(kept);
    until(&worlds, || worlds.iter().all(|world| used(world) == 0)).await;

    // One that has come and gone before the writer.
    let (to, from) = ends(&worlds)?;
    drop(from.pipe_reader::<u8>("early", 64)?);
    let mut writer = to.pipe_writer::<u8>("early").await?;
    let sent = async { writer.send([1]).await.and(writer.send([2]).await) };
    fails(sent.await, ErrorKind::BrokenPipe);
    close(worlds).await
}

async fn ends_pair_up_by_name_and_in_order(worlds: Vec<World>) -> Result<()> {
    let ((to, from), names) = (ends(&worlds)?, ["", "a", "A", "名前"].repeat(25));
    for polls in 0..5 {
        poll_times(&mut to.pipe_writer::<u64>("a"), polls).await;
    }
    let early: Vec<_> = names[..50].iter().map(|name| to.pipe_writer::<u64>(name)).collect();
    let readers: Vec<_> =
        names.iter().map(|name| from.pipe_reader::<u64>(name, 1)).collect::<Result<_>>()?;
    let mut writers = try_join_all(early).await?;
    // This one is given a reader, and gives it back.
    drop(to.pipe_writer::<u64>(names[50]));
    writers.extend(try_join_all(names[50..].iter().map(|name| to.pipe_writer(name))).await?);
    for (writer, number) in writers.iter_mut().zip(0..) {
        writer.send([number]).await?;
    }
    for (mut reader, number) in readers.into_iter().zip(0..) {
        assert_eq!(*next(&mut reader).await?, [number]);
    }
    close(worlds).await
}

async fn what_cannot_be_opened_is_refused_with_the_cause(worlds: Vec<World>) -> Result<()> {
    let (to, from) = ends(&worlds)?;
    for capacity in [0, (1 << 28) + 1, usize::MAX] {
        fails(from.pipe_reader::<f32>("x", capacity), ErrorKind::InvalidInput);
    }
    assert!(
        fails(from.pipe_reader::<f32>("x", MIB), ErrorKind::OutOfMemory)
            .to_string()
            .contains("RMA_HEAP_LIMIT")
    );
    let mut reader = from.pipe_reader::<f32>("x", 16)?;
    blames(to.pipe_writer::<u32>("x").await, ErrorKind::Mismatch, 1);
    let mut writer = to.pipe_writer::<f32>("x").await?;
    fails(writer.send(vec![0.0; MIB]).await, ErrorKind::OutOfMemory);
    writer.send([1.5]).await?;
    assert_eq!(*next(&mut reader).await?, [1.5]);
    let unanswered = to.pipe_writer::<u8>("y");
    close(worlds).await?;
    fails(unanswered.await, ErrorKind::Closed);
    fails(from.pipe_reader::<u8>("y", 1), ErrorKind::Closed);
    fails(writer.send([1.0]).await, ErrorKind::Closed);
    fails(reader.recv().await, ErrorKind::Closed);
    Ok(())
}

async fn a_lost_writer_is_an_error_after_its_messages(worlds: Vec<World>) -> Result<()> {
    let (mut writer, mut reader) = pipe::<u8>(&worlds, 1024).await?;
    writer.send([1]).await?;
    writer.send([2]).await?;
    writer.flush().await?;
    ends(&worlds)?.0.alloc::<u8>(1).await?;
    let (first, mut room) = (next(&mut reader).await?, writer.reserve(512).await?);
    room.fill(3);
    worlds[0].clone().abort();
    assert_eq!(*next(&mut reader).await?, [2]);
    blames(reader.recv().await, ErrorKind::PeerLost, 0);
    assert!(reader.next().await.unwrap().is_err() && reader.next().await.is_none());
    drop(reader);
    // No slice changes under its holder.
    assert!(*first == [1] && *room == [3; 512]);
    fails(room.commit(), ErrorKind::PeerLost);
    Ok(())
}

async fn a_lost_reader_fails_a_writer_that_waits(worlds: Vec<World>) -> Result<()> {
    let (mut writer, _reader) = pipe::<u8>(&worlds, 1).await?;
    writer.send([1]).await?;
    let (mut waiting, opening) =
        (writer.send([2]).boxed(), ends(&worlds)?.0.pipe_writer::<u8>("never"));
    assert_pending(&mut waiting).await;
    worlds[1].clone().abort();
    blames(waiting.await, ErrorKind::PeerLost, 1);
    blames(opening.await, ErrorKind::PeerLost, 1);
    Ok(())
}

async fn what_is_written_before_closing_arrives_with_no_further_call(
    worlds: Vec<World>,
) -> Result<()> {
    let (mut writer, mut reader) = pipe::<u8>(&worlds, 200_000).await?;
    let lens = [1, 2, 90_000, LARGE, 3];
    for len in lens {
        writer.send(pattern(len, len)).await?;
    }
    writer.close().await?;
    let closing = worlds[0].clone().close();
    ends(&worlds)?.1.closed().await?;
    for len in lens {
        assert_pattern(&next(&mut reader).await?, len, len);
    }
    assert!(reader.recv().await?.is_none());
    try_join(closing, worlds[1].clone().close()).await.map(drop)
}

async fn cancelled_sends_and_receives_lose_and_repeat_nothing(worlds: Vec<World>) -> Result<()> {
    let (mut writer, mut reader) = pipe::<u8>(&worlds, 1024).await?;
    let (len_of, mut random, mut sent, mut read) =
        (|n: usize| [8, 500, 20_000][n % 3], Random(1), 0, 0);
    while read < 60 {
        let mut send = writer.send(pattern(len_of(sent), sent)).boxed();
        sent += poll_times(&mut send, random.below(3)).await.transpose()?.iter().count();
        if let Some(message) = poll_times(&mut next(&mut reader).boxed(), random.below(3)).await {
            assert_pattern(&message?, len_of(read), read);
            read += 1;
        }
        step(&worlds).await;
    }
    drop(reader);
    close(worlds).await
}

async fn it_is_a_stream_and_a_sink(worlds: Vec<World>) -> Result<()> {
    let ((mut writer, first), (second, reader)) =
        (pipe::<u16>(&worlds, 100).await?, pipe(&worlds, 40).await?);
    let messages: Vec<Vec<u16>> = (0..200).map(|n| vec![n; usize::from(n) % 130]).collect();
    let writing = async {
        writer.send_all(&mut futures::stream::iter(messages.iter().map(Ok))).await?;
        writer.close().await
    };
    let reading = reader.map_ok(|message| message.to_vec()).try_collect::<Vec<_>>();
    assert_eq!(futures::try_join!(writing, first.forward(second), reading)?.2, messages);
    close(worlds).await
}

async fn tokio_copies_through_it_and_codecs_work(worlds: Vec<World>) -> Result<()> {
    let ((mut writer, mut reader), mut copy) = (pipe::<u8>(&worlds, 20_000).await?, Vec::new());
    let writing = async {
        writer.send([]).await?;
        writer.write_all(b"a line\nrest").await?;
        tokio::io::copy(&mut &pattern(LARGE, 0)[..], &mut writer).await?;
        writer.shutdown().await
    };
    let reading = async {
        let mut line = String::new();
        reader.read_line(&mut line).await?;
        assert_eq!((&*line, &*next(&mut reader).await?), ("a line\n", &b"rest"[..]));
        tokio::io::copy(&mut reader, &mut copy).await
    };
    try_join(writing, reading).await.unwrap();
    assert_pattern(&copy, LARGE, 0);
    assert_eq!(reader.read(&mut [0]).await.unwrap(), 0);
    fails(writer.send([1]).await, ErrorKind::InvalidInput);

    let (writer, reader) = pipe::<u8>(&worlds, 3000).await?;
    let frames = [0, 5, 70_000, 1].map(|len| bytes::Bytes::from(pattern(len, len)));
    let writing = futures::stream::iter(frames.clone().map(Ok))
        .forward(FramedWrite::new(writer, LengthDelimitedCodec::new()));
    let reading = FramedRead::new(reader, LengthDelimitedCodec::new()).try_collect::<Vec<_>>();
    assert_eq!(try_join(writing, reading).await.unwrap().1, frames);
    close(worlds).await
}

async fn a_pipe_that_never_pauses_lets_a_put_pass(worlds: Vec<World>) -> Result<()> {
    let (mut writer, mut reader) = pipe::<u8>(&worlds, 8 * MIB).await?;
    let (_region, remote) = share_zeros::<u8>(&worlds, 20_000).await?;
    let writing = async {
        let (message, mut put) = (pattern(MIB, 0), None);
        while put.as_mut().and_then(FutureExt::now_or_never).transpose()?.is_none() {
            writer.send(&message).await?;
            put.get_or_insert_with(|| remote.put_slice(0, &message[..20_000]));
        }
        writer.close().await
    };
    let reading = async {
        while reader.recv().await?.is_some() {}
        Ok(())
    };
    try_join(writing, reading).await.map(drop)
}

#[test]
fn a_writer_that_streams_waits_for_its_transport_however_large_the_pipe() {
    watch("a reader that makes no progress".into(), async || {
        let worlds = World::simulated(2, 1)?;
        let (mut writer, _reader) = pipe::<u8>(&worlds, 64 * MIB).await?;
        let message = pattern(MIB, 0);
        let sent = std::iter::from_fn(|| writer.send(&message).now_or_never()).count();
        assert!((1..8).contains(&sent), "{sent} MiB were taken");
        Ok(())
    })
}

#[test]
fn writers_that_have_been_shut_down_do_not_count_against_the_limit() {
    watch("4,100 pipes".into(), async || {
        let (worlds, mut kept) = (World::local(2)?, Vec::new());
        for _ in 0..4100 {
            let (mut writer, mut reader) = pipe::<u8>(&worlds, 1).await?;
            writer.shutdown().await.unwrap();
            assert!(reader.recv().await?.is_none());
            kept.push(writer);
        }
        Ok(())
    })
}
