use rma_async::window::Mode;
use rma_async::{Source, Word};

fn reach<B: Source, T: Word, M: Mode>(buffer: B) {
    let _ = buffer.into_raw();
    let _ = T::NUMBER;
    let _ = M::SYNC;
}

fn main() {}
