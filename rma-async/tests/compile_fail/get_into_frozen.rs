use rma_async::*;

fn get(remote: Remote<u8>, frozen: Frozen<u8>) {
    let _get = remote.get(0, frozen);
}

fn receive(peer: Peer, frozen: Frozen<u8>) {
    let _receive = peer.recv_into(0, frozen);
}

fn main() {}
