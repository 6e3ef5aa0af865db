use rma_async::*;

fn misuse(remote: Remote<u8>, buffer: Buf<u8>) -> u8 {
    let _put = remote.put(0, buffer);
    buffer[0]
}

fn main() {}
