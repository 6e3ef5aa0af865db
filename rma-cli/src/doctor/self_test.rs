//! Two ranks in this process, which do one of everything through the public API.

use std::sync::{Arc, OnceLock};

use futures::future::try_join;
use rma_async::{Encryption, Transport, World};

use super::deadline;
use super::exercise::{self, HEAP, Outcome, during};
use super::report::{SelfTest, Status};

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
    exercise::runtime()?.block_on(async {
        let roomy = World::builder().heap_limit(HEAP).peer_quota(HEAP);
        let roomy =
            if transport == Transport::Fabric { roomy.encryption(Encryption::Off) } else { roomy };
        let worlds = roomy.transport(transport).local(2)?;
        let [origin, target] = <[World; 2]>::try_from(worlds).expect("two ranks were asked for");
        name.get_or_init(|| origin.endpoint().transport_name().into());
        let (to_target, to_origin) = (origin.peer(1)?, target.peer(0)?);
        try_join(
            exercise::as_origin(&origin, &to_target),
            exercise::as_target(&target, &to_origin),
        )
        .await?;
        during("closing", try_join(origin.close(), target.close())).await.map(drop)
    })
}
