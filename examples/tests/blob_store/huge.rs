//! Blobs whose offsets do not fit in 32 bits.

use std::fs::File;
use std::io::Read;
use std::os::unix::fs::FileExt;
use std::sync::{Mutex, PoisonError};

use super::harness::{Over, Store, noise};
use super::process::{Process, succeeded};

const SIZE: u64 = 5 << 30;
const BLOCK: usize = 1 << 20;

fn five_gib_come_back_unchanged(over: Over) {
    static MEMORY: Mutex<()> = Mutex::new(());
    let _alone = MEMORY.lock().unwrap_or_else(PoisonError::into_inner);
    let store = Store::start(over, &["--capacity", "5GiB"]);
    let file = File::create_new(store.path("sparse")).unwrap();
    for at in [0, (2 << 30) - 9, (4 << 30) - 9, (4 << 30) + 123_456_789, SIZE - 100] {
        file.write_all_at(&noise(at % 1000, 100), at).unwrap();
    }
    succeeded(store.run(&["put", "key", "sparse"]));
    assert_eq!(store.list(), format!("key\t{SIZE}\n"));

    // Through a pipe, so that it needs no disk.
    let mut get = Process::start(&mut store.command(&["get", "key", "/dev/stdout"]));
    let (mut ours, mut theirs) = (vec![0; BLOCK], vec![0; BLOCK]);
    for at in (0..SIZE).step_by(BLOCK) {
        file.read_exact_at(&mut ours, at).unwrap();
        let read = get.pipes().stdout.as_mut().unwrap().read_exact(&mut theirs);
        assert!(read.is_ok(), "{:?}", get.finish());
        assert!(ours == theirs, "they differ after {at}");
    }
    assert_eq!(succeeded(get.finish()), b"");
    succeeded(store.run(&["delete", "key"]));
    assert!(store.server.resident_bytes() < 512 << 20);
}

#[test]
#[ignore = "needs 6 GiB of memory"]
fn five_gib_come_back_unchanged_on_shm() {
    five_gib_come_back_unchanged(Over::Shm);
}

#[test]
#[ignore = "needs 6 GiB of memory"]
fn five_gib_come_back_unchanged_on_the_fabric() {
    five_gib_come_back_unchanged(Over::Fabric);
}
