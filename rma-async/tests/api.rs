//! What the public API promises in its types and its reference.

use std::fmt::{Debug, Display};
use std::path::Path;
use std::str::FromStr;
use std::{fs, io};

use rma_async::service::{Call, Channel, Client, ReplySink, ReplyStream};
use rma_async::window::*;
use rma_async::*;

macro_rules! are_handles {
    ($($type:ty),*) => {
        const _: () = {
            const fn is_handle<T: Debug + Send + Sync + Unpin + 'static>() {}
            $(is_handle::<$type>();)*
        };
    };
}

are_handles! {
    World, Endpoint, Builder, Peer, Listener, Address, Lane, Error, Failed<Buf<u8>>,
    Buf<u8>, Frozen<u8>, Message<Buf<u8>>, Region<Buf<u8>>, Token<u8>, Remote<u8>, RemoteBox<u8>,
    Layout<u8>, Reduction<u32>, Batch, Ticket<[u8]>, Replies, Aggregator,
    Operation<()>, Transfer<Buf<u8>>, Notifications, Client<u8, u8>, Call<u8>,
    Channel<u8, u8>, ReplyStream<u8>, ReplySink<u8>, CallCounts, ByteCounts, PeerAddress,
    PipeReader<u8>, PipeWriter<u8>, PipeMessage<u8>,
    Window<u8, Fence>, FenceEpoch<u8>, Exposure<u8>, Access<u8>, Lock<u8>, LocalLock<u8>, LockAll<u8>
}

/// The listing under `api/` cannot see into the future of an `async fn`.
#[expect(dead_code, reason = "it only has to compile")]
fn async_functions_give_futures_that_are_send(
    mut reader: PipeReader<u8>,
    mut writer: PipeWriter<u8>,
    channel: Channel<u8, u8>,
    mut sink: ReplySink<u8>,
) {
    fn is_send(_: impl Future + Send) {}
    is_send(World::init());
    is_send(World::init_or_spawn(2));
    is_send(World::builder().init());
    is_send(World::builder().init_or_spawn(2));
    is_send(channel.client());
    is_send(sink.send(0));
    is_send(sink.send_all(futures::stream::empty::<Result<u8>>()));
    is_send(reader.recv());
    is_send(writer.send([0]));
    is_send(writer.reserve(1));
    is_send(writer.flush());
    is_send(writer.close());
}

/// Adds the public functions under `path` that give a future or a stream, and whether each says what dropping that does.
fn find_futures(path: &Path, found: &mut Vec<(String, bool)>) {
    const FUTURES: [&str; 8] = [
        "async fn",
        "Operation<",
        "Transfer<",
        "Handover<",
        "Call<",
        "ReplyStream<",
        "impl Future",
        "Notifications",
    ];
    if path.is_dir() {
        return path.read_dir().unwrap().for_each(|it| find_futures(&it.unwrap().path(), found));
    }
    let text = fs::read_to_string(path).unwrap();
    for (at, _) in text.match_indices("pub fn ").chain(text.match_indices("pub async fn ")) {
        let signature = text[at..].split('{').next().unwrap();
        if FUTURES.iter().any(|name| signature.contains(name)) {
            let above = text[..at].trim_end().lines().rev().map(str::trim);
            let mut docs = above.take_while(|line| line.starts_with(['/', '#']));
            let says = docs.any(|line| line == "/// # Cancel safety");
            found.push((format!("{}: {signature}", path.display()), says));
        }
    }
}

#[test]
fn every_future_has_a_section_on_cancel_safety() {
    let mut found = Vec::new();
    find_futures(&Path::new(env!("CARGO_MANIFEST_DIR")).join("src"), &mut found);
    assert!(found.len() > 80, "only {} were found", found.len());
    found.retain(|(_, says)| !says);
    assert!(found.is_empty(), "{found:#?}");
}

#[test]
fn settings_parse_as_they_print() {
    fn check<T: Debug + Display + FromStr<Err = Error> + PartialEq>(values: [T; 3], names: &str) {
        for (value, name) in values.into_iter().zip(names.split(' ')) {
            assert_eq!(value.to_string(), name);
            assert_eq!(format!(" {} ", name.to_uppercase()).parse::<T>().unwrap(), value);
        }
        assert_eq!("other".parse::<T>().unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    use {LanePolicy::*, ProgressMode::*, ProgressPlace::*};
    check([Transport::Auto, Transport::Shm, Transport::Fabric], "auto shm fabric");
    check([Adaptive, Poll, Interrupt], "adaptive poll interrupt");
    check([Thread, Runtime, Manual], "thread runtime manual");
    check([Scalable, Shared, Dedicated], "scalable shared dedicated");
    check([Fit::Next, Fit::Best, Fit::Worst], "next best worst");
}

#[test]
fn buffers_print_compare_and_iterate_as_slices_do() -> io::Result<()> {
    let world = World::simulated(1, 0)?.remove(0);
    let mut buffer = world.buf_from(&[1usize, 2])?;
    for element in &mut buffer {
        *element += 1;
    }
    assert_eq!(format!("{buffer:?}"), "[2, 3]");
    assert_ne!(buffer, world.buf(2)?);

    let sums = futures::executor::block_on(world.allreduce(buffer, Reduction::SUM))?.freeze();
    assert_eq!(sums, Frozen::from(vec![2, 3]));
    assert_eq!([1, 1].iter().zip(&sums).count(), 2);
    Ok(())
}
