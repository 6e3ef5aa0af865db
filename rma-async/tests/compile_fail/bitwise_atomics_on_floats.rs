use rma_async::*;

fn misuse(remote: Remote<f64>) {
    let _old = remote.fetch_xor(0, 1.0);
}

fn main() {}
