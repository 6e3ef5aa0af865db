//! Clients that are killed or stopped in the middle of a transfer.

use rustix::process::Signal;

use super::harness::{LONG, Over, Store, noise};
use super::process::{assert_fails, eventually};

on_each_transport!(
    a_killed_put_leaves_the_old_value_and_frees_its_room,
    a_stopped_reader_does_not_keep_a_delete_waiting,
    killed_clients_leave_no_descriptors_or_memory_behind,
);

fn a_killed_put_leaves_the_old_value_and_frees_its_room(over: Over) {
    let store = Store::start(over, &["--capacity", &(LONG + 3).to_string()]);
    let value = noise(1, LONG);
    store.put("key", b"old").unwrap();
    let put = store.begin_put("key", &value);
    assert!(store.put("other", &value).is_err(), "the put holds no room");
    drop(put);
    eventually("the room is free", || store.put("other", &value).is_ok());
    assert_eq!(store.get("key").unwrap(), b"old");
}

fn a_stopped_reader_does_not_keep_a_delete_waiting(over: Over) {
    let store = Store::start(over, &["--capacity", &LONG.to_string(), "--grace", "0.1"]);
    let old = noise(1, LONG);
    store.put("key", &old).unwrap();
    let mut get = store.begin_get("key");
    get.stop();
    store.delete("key").unwrap();
    store.put("other", &noise(2, LONG)).unwrap();

    get.signal(Signal::CONT);
    let output = get.finish();
    assert!(old[1..].starts_with(&output.stdout));
    // Over shared memory it is disconnected only if it has stopped within a copy.
    let errors = assert_fails(output, 1, "blob-store:");
    assert!(errors.contains("connection has broken") || errors.contains("no key"), "{errors}");
}

fn killed_clients_leave_no_descriptors_or_memory_behind(over: Over) {
    let (store, value) = (Store::start(over, &[]), noise(1, LONG));
    let kill_two = || {
        store.put("key", &value).unwrap();
        drop((store.begin_put("key", &value), store.begin_get("key")));
        store.delete("key").unwrap();
    };
    // The first have the server open what it keeps, and warm its heap.
    kill_two();
    let (descriptors, resident) = (store.server.descriptors(), store.server.resident_bytes());
    (0..4).for_each(|_| kill_two());
    // The heap may have another segment, with its descriptor. Each round would leak nearly 2 * LONG.
    eventually("the descriptors are closed", || store.server.descriptors() <= descriptors + 2);
    eventually("the memory is free", || store.server.resident_bytes() < resident + 2 * LONG);
}
