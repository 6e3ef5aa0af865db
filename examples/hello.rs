//! Each rank writes a tile into the next one's memory, and computes while it travels.
use rma_async::{Result, World};

#[tokio::main]
async fn main() -> Result<()> {
    let world = World::init_or_spawn(2).await?; // joins a launcher's job, or starts two ranks
    let next = world.peer((world.rank() + 1) % world.size())?;

    let theirs = next.alloc::<f64>(1 << 20).await?; // the peer's memory, freed on drop
    let mut tile = world.buf::<f64>(1 << 20)?; // ours, a plain slice
    tile.fill(world.rank() as f64);

    let put = theirs.put(0, tile); // under way from this line
    let roots: f64 = (0..1_000_000).map(|i| f64::from(i).sqrt()).sum(); // never yields
    put.await?; // the data is there, and the buffer is ours again
    theirs.deliver(7).await?; // now it is the peer's, as a message with tag 7

    let message = world.recv::<f64>(7).await?;
    assert!(message.iter().all(|&x| x == message.source() as f64));
    println!(
        "rank {} computed {roots:.0} and got a tile from rank {}",
        world.rank(),
        message.source()
    );
    world.close().await
}
