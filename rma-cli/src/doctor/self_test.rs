//! Two ranks in this process, which do one of everything through the public API.

use std::error::Error;
use std::sync::{Arc, OnceLock};

use rma_async::{Encryption, Transport, World};

use super::deadline;
use super::report::{SelfTest, Status};

/// Above every inject size, the largest eager limit, and the default threshold for offloading.
const LARGE: usize = 1 << 20;
const MESSAGES: [(&str, usize); 2] = [("a small message", 16), ("a large message", LARGE)];
const TAG: u64 = 1;

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

pub fn run(transport: Transport) -> SelfTest {
    // The name is worth having even from a test that never returns.
    let name = Arc::new(OnceLock::new());
    let named = name.clone();
    let test = move || both_ranks(transport, &named).map_err(|error| error.to_string());
    let what = match transport {
        Transport::Fabric => "the self-test over the fabric",
        Transport::Tcp => "the self-test over TCP",
        _ => "the self-test over shared memory",
    };
    let error = deadline::within(what, test).flatten().err();
    let status = if error.is_none() { Status::Passed } else { Status::Failed };
    SelfTest { status, transport: name.get().cloned(), error }
}

fn both_ranks(transport: Transport, name: &OnceLock<String>) -> Outcome {
    // RMA_PROGRESS_PLACE may ask for a runtime.
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime =
        runtime.map_err(|error| format!("cannot start a runtime: {error}; check `ulimit -n`"))?;
    runtime.block_on(async {
        // A heap or a quota too small for this test may be just right for the user's job.
        let roomy = World::builder().heap_limit(64 * LARGE).peer_quota(64 * LARGE);
        let roomy =
            if transport == Transport::Fabric { roomy.encryption(Encryption::Off) } else { roomy };
        let worlds = roomy.transport(transport).local(2)?;
        let [origin, target] = <[World; 2]>::try_from(worlds).expect("two ranks were asked for");
        name.get_or_init(|| origin.endpoint().transport_name().into());
        futures::future::try_join(as_origin(origin), as_target(target)).await.map(|_| ())
    })
}

async fn as_origin(world: World) -> Outcome {
    let (peer, bytes) = (world.peer(1)?, pattern(LARGE));

    let theirs = during("an allocation", peer.alloc::<u8>(LARGE)).await?;
    during("a put", theirs.put(0, world.buf_from(&bytes)?)).await?;
    let back = during("a get", theirs.get(0, world.buf::<u8>(LARGE)?)).await?;
    check("a put and a get", back[..] == bytes)?;

    let counter = during("an allocation", peer.alloc::<u64>(1)).await?;
    during("an atomic", counter.store(0, 40)).await?;
    let before = during("an atomic", counter.fetch_add(0, 2)).await?;
    let after = during("an atomic", counter.load(0)).await?;
    check("an atomic", (before, after) == (40, 42))?;

    for (step, len) in MESSAGES {
        during(step, peer.send(TAG, world.buf_from(&pattern(len))?)).await?;
    }
    drop((theirs, counter));
    during("closing", world.close()).await
}

async fn as_target(world: World) -> Outcome {
    let peer = world.peer(0)?;
    for (step, len) in MESSAGES {
        let message = during(step, peer.recv::<u8>(TAG)).await?;
        check(step, message[..] == pattern(len))?;
    }
    during("closing", world.close()).await
}

/// The period is prime, so that a misplaced page or fragment shows.
fn pattern(len: usize) -> Vec<u8> {
    (1..=251).cycle().take(len).collect()
}

async fn during<T, E: Into<rma_async::Error>>(
    step: &str,
    operation: impl Future<Output = Result<T, E>>,
) -> Outcome<T> {
    operation.await.map_err(|error| format!("{step} failed: {}", error.into()).into())
}

fn check(step: &str, is_right: bool) -> Outcome {
    if is_right { Ok(()) } else { Err(format!("{step} gave the wrong bytes").into()) }
}
