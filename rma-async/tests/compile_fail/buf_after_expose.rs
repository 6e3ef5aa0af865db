use rma_async::*;

fn misuse(world: World, buffer: Buf<u8>) -> u8 {
    let _region = world.expose(buffer);
    buffer[0]
}

fn main() {}
