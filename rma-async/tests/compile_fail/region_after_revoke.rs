use rma_async::*;

fn misuse(region: Region<Buf<u8>>) {
    let _buffer = region.revoke();
    let _put = region.put_value(0, 1);
}

fn main() {}
