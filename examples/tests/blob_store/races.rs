//! Gets whose blob is replaced or deleted meanwhile.

use super::harness::{LONG, Over, Store, noise};
use super::process::{assert_fails, eventually, succeeded};

on_each_transport!(
    a_get_that_races_with_overwrites_is_never_a_mix,
    a_get_that_is_under_way_outlasts_a_delete,
    a_get_that_is_too_slow_is_told_what_became_of_its_blob,
);

fn a_get_that_races_with_overwrites_is_never_a_mix(over: Over) {
    // With no grace, every overwrite revokes what a reader is in the middle of.
    let store = Store::start(over, &["--grace", "0"]);
    let values = [noise(1, LONG), noise(2, LONG - 7), noise(3, LONG)];
    store.put("key", &values[0]).unwrap();
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| {
            values.iter().cycle().take(15).for_each(|value| store.put("key", value).unwrap());
        });
        loop {
            assert!(values.contains(&store.get("key").unwrap()));
            if writer.is_finished() {
                break;
            }
        }
    });
    assert!(store.files().is_empty());
}

fn a_get_that_is_under_way_outlasts_a_delete(over: Over) {
    let (store, value) = (Store::start(over, &["--grace", "100"]), noise(1, LONG));
    store.put("key", &value).unwrap();
    let mut get = store.begin_get("key");
    std::thread::scope(|scope| {
        scope.spawn(|| store.delete("key").unwrap());
        eventually("the key is gone", || store.get("key").is_err());
        assert!(succeeded(get.finish()) == value[1..]);
    });
}

fn a_get_that_is_too_slow_is_told_what_became_of_its_blob(over: Over) {
    let (store, old) = (Store::start(over, &["--grace", "0"]), noise(1, LONG));
    store.put("key", &old).unwrap();
    let mut get = store.begin_get("key");
    store.put("key", &noise(2, LONG)).unwrap();
    let output = get.finish();
    assert!(old[1..].starts_with(&output.stdout));
    assert_fails(output, 1, "was replaced when only part had gone to /dev/stdout");

    let mut get = store.begin_get("key");
    store.delete("key").unwrap();
    assert_fails(get.finish(), 1, r#"no key "key""#);
}
