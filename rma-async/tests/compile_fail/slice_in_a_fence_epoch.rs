use rma_async::window::*;

fn misuse(epoch: FenceEpoch<u8>, exposure: Exposure<u8>) -> u8 {
    epoch[0] + exposure[0]
}

fn main() {}
