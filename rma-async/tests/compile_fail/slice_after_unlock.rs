use rma_async::window::*;

fn misuse(lock: LocalLock<u8>) -> u8 {
    let slice = &lock[..];
    let _unlock = lock.unlock();
    slice[0]
}

fn main() {}
