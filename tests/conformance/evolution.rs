//! A call runs as it was meant or fails, whatever types the two sides have, and reaches only its own server.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::marker::PhantomData;
use std::sync::atomic::Ordering::SeqCst;

use futures::future::{join, select, try_join_all};
use futures::try_join;
use rma_async::service::{Client, Server, Service, async_trait};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::service::{Caller, Request, Tester};
use crate::support::*;

promises! {
    a_request_is_understood_by_its_names_or_refused([2]);
    each_world_has_a_server_of_its_own([2]);
    the_calls_of_a_server_that_is_dropped_fail([2]);
}

/// Replies with its name, and the request as it has understood it.
struct Describer<Q>(&'static str, PhantomData<fn(Q)>);

#[async_trait]
impl<Q: DeserializeOwned + Debug + Send + 'static> Service for Describer<Q> {
    type Request = Q;
    type Reply = String;

    async fn call(&self, _: Peer, request: Q) -> String {
        format!("{}{request:?}", self.0)
    }
}

async fn understood<Q: DeserializeOwned + Debug + Send + 'static>(
    worlds: &[World],
    request: impl Serialize,
) -> Result<String> {
    let ((to, from), server) = (ends(worlds)?, Server::new(Describer::<Q>("", PhantomData)));
    let calling = async {
        let reply = Client::new(to).call(&request).await;
        server.drain();
        reply
    };
    let (served, reply) = join(server.serve_peer(from), calling).await;
    served.and(reply)
}

#[derive(Debug, Serialize, Deserialize)]
enum Old {
    Get(u8),
    Pay { from: u8, to: u8 },
}

#[derive(Debug, Serialize, Deserialize)]
enum New {
    Delete(u8),
    Pay { to: u8, memo: Option<String>, from: u8 },
    Get(u8),
}

#[derive(Debug, Serialize, Deserialize)]
struct Attributes {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    skipped: Option<u8>,
    #[serde(flatten)]
    rest: BTreeMap<String, Untagged>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(untagged)]
enum Untagged {
    Number(i64),
    Text(String),
}

#[derive(Debug, Serialize, Deserialize)]
enum Nested {
    Leaf,
    Within(Box<Nested>),
}

/// Borrows from the message, as hand-written code often does.
#[derive(Debug)]
struct Length(#[expect(dead_code)] usize);

impl<'de> Deserialize<'de> for Length {
    fn deserialize<D: serde::Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        <&str>::deserialize(from).map(|text| Self(text.len()))
    }
}

async fn a_request_is_understood_by_its_names_or_refused(worlds: Vec<World>) -> Result<()> {
    let pay = New::Pay { to: 2, memo: Some("rent".into()), from: 1 };
    assert_eq!(understood::<Old>(&worlds, pay).await?, "Pay { from: 1, to: 2 }");
    let pay = Old::Pay { from: 1, to: 2 };
    assert_eq!(understood::<New>(&worlds, pay).await?, "Pay { to: 2, memo: None, from: 1 }");
    assert_eq!(understood::<New>(&worlds, Old::Get(7)).await?, "Get(7)");
    let error = fails(understood::<Old>(&worlds, New::Delete(7)).await, ErrorKind::Mismatch);
    assert!(error.to_string().contains("Delete"), "{error}");

    assert_eq!(understood::<i64>(&worlds, 101u64).await?, "101");
    fails(understood::<u64>(&worlds, -1i64).await, ErrorKind::Mismatch);
    fails(understood::<u8>(&worlds, 300u64).await, ErrorKind::Mismatch);
    fails(understood::<Old>(&worlds, 0u8).await, ErrorKind::Mismatch);

    let rest =
        [("a".into(), Untagged::Number(-3)), ("b".into(), Untagged::Text("x".into()))].into();
    let attributes = Attributes { skipped: None, rest };
    assert_eq!(format!("{attributes:?}"), understood::<Attributes>(&worlds, &attributes).await?);

    assert_eq!(understood::<Option<Option<u8>>>(&worlds, Some(Some(1))).await?, "Some(Some(1))");
    fails(
        understood::<Vec<Option<Option<u8>>>>(&worlds, [Some(None::<u8>)]).await,
        ErrorKind::InvalidInput,
    );
    assert_eq!(understood::<Option<()>>(&worlds, Some(())).await?, "Some(())");
    assert_eq!(understood::<Length>(&worlds, "four").await?, "Length(4)");
    let extremes = (u128::MAX, i128::MIN, i64::MIN, 0.1f32, 'é');
    let seen = understood::<(u128, i128, i64, f32, char)>(&worlds, extremes).await?;
    assert_eq!(seen, format!("{extremes:?}"));
    let deep = (0..300).fold(Nested::Leaf, |inner, _| Nested::Within(inner.into()));
    fails(understood::<Nested>(&worlds, deep).await, ErrorKind::Mismatch);
    close(worlds).await
}

async fn each_world_has_a_server_of_its_own(worlds: Vec<World>) -> Result<()> {
    let splits = try_join_all(worlds.iter().map(|world| world.split(0, 0))).await?;
    let [first, second] =
        ["job ", "split "].map(|name| Server::new(Describer::<u8>(name, PhantomData)));
    let calling = async {
        for number in 0..3 {
            for (worlds, name) in [(&splits, "split"), (&splits, "split"), (&worlds, "job")] {
                let reply: String = Client::new(ends(worlds)?.0).call(&number).await?;
                assert_eq!(reply, format!("{name} {number}"));
            }
        }
        fails(second.serve_peer(ends(&worlds)?.1).await, ErrorKind::InvalidInput);
        first.drain();
        second.drain();
        Ok(())
    };
    try_join!(first.serve_peer(ends(&worlds)?.1), second.serve_peer(ends(&splits)?.1), calling)?;
    close(worlds).await
}

async fn the_calls_of_a_server_that_is_dropped_fail(worlds: Vec<World>) -> Result<()> {
    let ((to, from), server) = (ends(&worlds)?, Server::new(Tester::default()));
    let call = Caller::new(to).call(&Request::Wait);
    let has_begun = until(&worlds, || server.service().running.load(SeqCst) == 1);
    drop(select(Box::pin(server.serve_peer(from)), Box::pin(has_begun)).await);
    blames(call.await, ErrorKind::PeerFailed, 1);
    close(worlds).await
}
