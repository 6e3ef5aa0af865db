//! Servers that are told to end, or die.

use std::io::Write;

use rustix::process::Signal;

use super::harness::{LONG, Over, Store, noise};
use super::process::{assert_fails, eventually, succeeded};

on_each_transport!(
    a_drain_lets_transfers_finish,
    a_drain_gives_up_on_a_stuck_client,
    a_client_says_that_its_server_has_died,
);

fn a_drain_lets_transfers_finish(over: Over) {
    let (mut store, value) = (Store::start(over, &["--grace", "100"]), noise(1, LONG));
    store.put("key", &value).unwrap();
    let (mut put, mut get) = (store.begin_put("other", &value), store.begin_get("key"));
    store.server.signal(Signal::TERM);
    eventually("it stops listening", || !store.run(&["list"]).status.success());
    put.pipes().stdin.as_mut().unwrap().write_all(&value).unwrap();
    succeeded(put.finish());
    assert!(succeeded(get.finish()) == value[1..]);
    assert_eq!(succeeded(store.server.finish()), b"");
}

fn a_drain_gives_up_on_a_stuck_client(over: Over) {
    let mut store = Store::start(over, &["--grace", "0.1"]);
    let put = store.begin_put("key", &noise(1, LONG));
    put.stop();
    store.server.signal(Signal::INT);
    assert_fails(store.server.finish(), 0, "without the clients that have not finished");
}

fn a_client_says_that_its_server_has_died(over: Over) {
    let mut store = Store::start(over, &[]);
    let mut put = store.begin_put("key", &noise(1, LONG));
    store.server.signal(Signal::KILL);
    store.server.finish();
    // Its input stays open, so it has to notice by itself.
    let _input = put.pipes().stdin.take();
    assert_fails(put.finish(), 1, "the connection has broken");
}

#[test]
fn an_interrupted_put_stores_nothing() {
    let store = Store::start(Over::Shm, &[]);
    let mut put = store.begin_put("key", &noise(1, LONG));
    let _input = put.pipes().stdin.take();
    put.signal(Signal::INT);
    assert_fails(put.finish(), 1, "interrupted");
    assert_eq!(store.list(), "");
}
