use rma_async::*;

fn misuse(remote: Remote<f64>) {
    let _accumulate = remote.accumulate_slice(0, &[1.0], Reduction::<f64>::XOR);
}

fn main() {}
