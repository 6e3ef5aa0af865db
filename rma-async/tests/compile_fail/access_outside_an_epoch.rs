use rma_async::window::*;

fn misuse(fences: Window<u8, Fence>, pscw: Window<u8, Pscw>) {
    let _ = (fences.target(0), fences.lock(0), pscw.target(0));
}

fn main() {}
