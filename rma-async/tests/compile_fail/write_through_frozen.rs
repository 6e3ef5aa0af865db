use rma_async::*;

fn misuse(frozen: &mut Frozen<u8>) {
    frozen[0] = 1;
}

fn main() {}
