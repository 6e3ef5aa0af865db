use rma_async::window::*;

fn misuse(locks: Window<u8, Locks>, open: Window<u8, NoEpochs>, lock: Lock<u8>) -> u8 {
    locks[0] + open[0] + lock[0]
}

fn main() {}
