use rma_async::*;

fn region(region: &Region<Buf<u8>>) -> &[u8] {
    region
}

fn remote(remote: &Remote<u8>) -> &[u8] {
    remote
}

fn boxed(boxed: &RemoteBox<u8>) -> &[u8] {
    boxed
}

fn main() {}
