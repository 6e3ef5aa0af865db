use rma_async::*;

fn exposed(endpoint: Endpoint, pages: Pages<u8>) -> u8 {
    let _region = endpoint.expose(pages);
    pages[0][0]
}

fn in_flight(remote: Remote<u8>, mut pages: Pages<u8>) {
    let page = &mut pages[0];
    let _get = remote.get(0, pages);
    page[0] = 1;
}

fn returned(pool: Pool<u8>) -> u8 {
    let page = {
        let pages = pool.take([0]).unwrap();
        &pages[0]
    };
    page[0]
}

fn pooled(endpoint: Endpoint, memory: Vec<u8>) -> u8 {
    let _pool = endpoint.pool::<u8, _>(memory, 1);
    memory[0]
}

fn borrowed(endpoint: Endpoint) {
    let mut memory = [0u8; 8];
    let _pool = endpoint.pool::<u8, _>(&mut memory[..], 1);
}

fn main() {}
