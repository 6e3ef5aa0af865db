use rma_async::*;

fn cloned(pages: Pages<u8>) -> Pages<u8> {
    pages.clone()
}

fn written(mut frozen: FrozenPages<u8>) {
    frozen[0][0] = 1;
}

fn filled(remote: Remote<u8>, frozen: FrozenPages<u8>) {
    let _get = remote.get(0, frozen);
}

fn from_a_pointer(endpoint: Endpoint, start: *mut u8) {
    let _pool = endpoint.pool_from_raw_parts(start, 8, 1, ());
}

fn main() {}
