//! What the tests that need a process of their own share.
#![allow(dead_code, reason = "each test binary uses a part")]

pub mod kernel;
pub mod processes;
pub mod procfs;
pub mod seccomp;
pub mod service;

use std::fmt::Debug;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use rma_async::{Builder, Error, ErrorKind, Peer, Remote, Result, World};

pub const MIB: usize = 1 << 20;

/// The test binary named `fabric` runs everything over it.
pub const ON_FABRIC: bool = matches!(env!("CARGO_CRATE_NAME").as_bytes(), b"fabric");
/// The one named `tcp` does the same, with encryption if `RMA_ENCRYPTION` is `on`.
pub const ON_TCP: bool = matches!(env!("CARGO_CRATE_NAME").as_bytes(), b"tcp");
pub const ON_NETWORK: bool = ON_FABRIC || ON_TCP;

/// How long anything may take, however busy the machine is.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Blocks until `check` gives `expected`.
#[track_caller]
pub fn settles_at<T: PartialEq + Debug>(expected: T, mut check: impl FnMut() -> T) {
    let deadline = Instant::now() + PATIENCE / 3;
    loop {
        let seen = check();
        if seen == expected {
            return;
        }
        assert!(Instant::now() < deadline, "{seen:?} never became {expected:?}");
        std::thread::sleep(Duration::from_millis(2));
    }
}

/// A free port for a server that restarts. The kernel gives no port so low to another test meanwhile.
pub fn reserved_port() -> String {
    let first = 10_000 + std::process::id() % 20_000;
    let mut places = (first..).map(|port| format!("127.0.0.1:{port}"));
    places.find(|place| std::net::TcpListener::bind(place).is_ok()).unwrap()
}

pub fn one_thread_runtime() -> tokio::runtime::Runtime {
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap()
}

/// Both ranks of a world within this process.
pub fn pair(builder: Builder) -> [World; 2] {
    builder.local(2).unwrap().try_into().unwrap()
}

/// The other rank in a world of two.
pub fn other(world: &World) -> Peer {
    world.peer(1 - world.rank()).unwrap()
}

/// Polls `future` to its end, and makes progress by hand for its `target`.
pub fn drive<T, E: Debug>(target: &World, future: impl Future<Output = Result<T, E>>) -> T {
    let mut future = pin!(future);
    loop {
        if let Poll::Ready(result) = future.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            return result.unwrap();
        }
        target.endpoint().progress();
    }
}

/// Attaches the region whose token `owner` sends with `tag`.
pub async fn attach_sent<T: rma_async::Pod>(owner: &Peer, tag: u64) -> Result<Remote<T>> {
    owner.attach(owner.recv_value(tag).await?).await
}

#[track_caller]
pub fn assert_lost<T: Debug>(result: Result<T, impl Into<Error> + Debug>, rank: usize) {
    let error: Error = result.expect_err("the peer is lost").into();
    assert_eq!((error.kind(), error.rank()), (ErrorKind::PeerLost, Some(rank)), "{error}");
    assert!(error.to_string().contains(&format!("rank {rank}")), "{error}");
}

#[track_caller]
pub fn assert_fails<T: Debug>(result: Result<T>, kind: ErrorKind, words: &str) {
    let error = result.expect_err(words);
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

/// Declares one test for each case, which passes its arguments to `$check`.
macro_rules! cases {
    ($check:ident: $($name:ident($($argument:expr),*);)*) => {$(
        #[test]
        fn $name() {
            $check($($argument),*);
        }
    )*};
}
pub(crate) use cases;
