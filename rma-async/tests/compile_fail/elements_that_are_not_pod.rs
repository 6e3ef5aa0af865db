use rma_async::*;

fn misuse(world: World) {
    let _buffer = world.buf::<bool>(1);
}

fn main() {}
