use rma_async::*;

fn misuse(remote: Remote<u8>, buffer: Buf<u8>) -> u8 {
    let slice = &buffer[..];
    let _get = remote.get(0, buffer);
    slice[0]
}

fn main() {}
