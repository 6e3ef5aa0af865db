//! What goes in comes out, as far as there is room.

use std::fs;

use super::harness::{Over, Store, noise, program};
use super::process::{Process, assert_fails, succeeded};
use super::protocol::{CHUNK, IN_FLIGHT, LONGEST_KEY};

on_each_transport!(
    blobs_of_odd_sizes_come_back_unchanged,
    keys_are_overwritten_listed_and_deleted,
    a_full_store_refuses_and_loses_nothing,
);

fn blobs_of_odd_sizes_come_back_unchanged(over: Over) {
    let (store, ring) = (Store::start(over, &[]), IN_FLIGHT * CHUNK);
    for len in [0, 1, 4097, CHUNK - 1, CHUNK, CHUNK + 1, ring, ring + 1, 2 * ring + CHUNK - 1] {
        let bytes = noise(len as u64, len);
        store.put("key", &bytes).unwrap();
        assert!(store.get("key").unwrap() == bytes, "{len} bytes");
    }
}

fn keys_are_overwritten_listed_and_deleted(over: Over) {
    let (store, new) = (Store::start(over, &[]), noise(1, 3 * CHUNK + 5));
    for key in ["b", "é ü", "a"] {
        store.put(key, b"old").unwrap();
    }
    fs::write(store.path("in"), &new).unwrap();
    succeeded(store.run(&["put", "b", "in"]));
    succeeded(store.run(&["delete", "a"]));
    assert_eq!(store.list(), format!("b\t{}\né ü\t3\n", new.len()));
    succeeded(store.run(&["get", "b", "out"]));
    assert!(fs::read(store.path("out")).unwrap() == new);
    assert_eq!(store.get("a").unwrap_err().to_string(), r#"there is no key "a""#);
}

fn a_full_store_refuses_and_loses_nothing(over: Over) {
    let (store, old) = (Store::start(over, &["--capacity", "10m"]), noise(1, 6 << 20));
    store.put("a", &old).unwrap();
    let refusal = store.put("a", &noise(2, 5 << 20)).unwrap_err().to_string();
    assert!(refusal.contains("needs 5242880 bytes, and 4194304 of 10485760 are free"), "{refusal}");
    // One with no length is refused on the way.
    assert_fails(store.run(&["put", "a", "/dev/zero"]), 1, "the store is full");
    store.put("b", &noise(3, 4 << 20)).unwrap();
    assert!(store.put("c", b"1").is_err());
    assert!(store.get("a").unwrap() == old);
    store.delete("a").unwrap();
    store.put("c", &old).unwrap();
}

#[test]
fn a_capacity_is_read_as_people_type_it() {
    for (text, bytes) in
        [("64MiB", 64 << 20), (" 64 M ", 64 << 20), ("1.5g", 3 << 29), ("4096", 4096), ("0", 0u64)]
    {
        let store = Store::start(Over::Shm, &["--capacity", text]);
        fs::File::create(store.path("in")).unwrap().set_len(bytes + 1).unwrap();
        assert_fails(store.run(&["put", "key", "in"]), 1, &format!("{bytes} of {bytes} are free"));
    }
}

#[test]
fn the_default_capacity_is_within_the_heap_and_a_given_one_need_not_be() {
    for (options, capacity) in [(&[][..], 12 << 20), (&["--capacity", "20m"], 20 << 20)] {
        let mut command = Over::Shm.command(&[]);
        command.env("RMA_HEAP_LIMIT", "16m");
        let store = Store::start_by(Over::Shm, command, options);
        store.put("all", &noise(1, capacity)).unwrap();
        assert_fails(store.run(&["put", "more", "/proc/version"]), 1, "the store is full");
    }
}

#[test]
fn a_list_of_several_pages_has_each_key_once_and_in_order() {
    let store = Store::start(Over::Shm, &[]);
    assert_eq!(store.list(), "");
    let keys: Vec<_> = (0..600).map(|index| format!("{index:0LONGEST_KEY$}")).collect();
    keys.iter().rev().for_each(|key| store.put(key, b"").unwrap());
    assert!(store.list() == keys.iter().map(|key| format!("{key}\t0\n")).collect::<String>());

    let mut unread = Process::start(&mut store.command(&["list"]));
    unread.pipes().stdout = None;
    succeeded(unread.finish());
}

#[test]
fn any_key_takes_one_line_of_the_list() {
    let store = Store::start(Over::Shm, &[]);
    for key in ["", "-x", "a\tb\r\nc", r"a\t", "../日本"] {
        succeeded(store.run(&["put", key, "/dev/null"]));
    }
    assert_eq!(store.list(), "\t0\n-x\t0\n../日本\t0\na\\tb\\r\\nc\t0\na\\\\t\t0\n");
}

#[test]
fn the_server_raises_its_limit_on_descriptors() {
    let mut command = Over::Shm.watched("sh");
    command.args(["-c", r#"ulimit -Sn 64 && exec "$0" "$@""#]).arg(program());
    let limits = Store::start_by(Over::Shm, command, &[]).server.fact("limits", "Max open files");
    assert_eq!(limits[0], limits[1]);
}
