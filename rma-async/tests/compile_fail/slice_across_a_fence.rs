use rma_async::window::*;

fn misuse(window: Window<u8, Fence>) -> u8 {
    let slice = &window[..];
    let _fence = window.fence();
    slice[0]
}

fn main() {}
