use rma_async::*;

fn misuse(boxed: RemoteBox<u8>) {
    let _delivery = boxed.deliver(0);
    let _put = boxed.put_value(0, 1);
}

fn main() {}
