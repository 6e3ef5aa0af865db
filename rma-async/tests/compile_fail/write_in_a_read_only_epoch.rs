use rma_async::window::*;

fn misuse(mut epoch: FenceEpoch<u8, ReadOnly>, mut exposure: Exposure<u8, ReadOnly>) {
    epoch[0] = 1;
    exposure[0] = 1;
}

fn main() {}
