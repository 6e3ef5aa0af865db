use rma_async::window::*;

async fn neighbour(epoch: FenceEpoch<u8, ReadOnly>) -> u8 {
    let slice = epoch.neighbour(0).await.unwrap().unwrap();
    let _fence = epoch.end();
    slice[0]
}

async fn writable_neighbour(epoch: FenceEpoch<u8>) {
    let _ = epoch.neighbour(0).await;
}

fn part_beside_interior(mut exposure: Exposure<u8, Halos>) {
    let part = exposure.part();
    exposure.fill(1);
    let _ = part.read(0, &mut [0]);
}

fn main() {}
