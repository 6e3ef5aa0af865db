//! The ranks take turns, and half of a round trip is reported.

use rma_async::{Buf, Peer, Remote, World};

use super::{DATA, Figure, exchange, take};
use crate::Result;
use crate::stamp::{self, ensure};
use crate::timing::{Steps, ns_per_step};

struct Notify {
    peer: Peer,
    target: Remote<u8>,
    buffer: Option<Buf<u8>>,
    count: u64,
}

impl Steps for Notify {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let (mut buffer, goes_first) = (take(&mut self.buffer)?, self.peer.rank() == 1);
        for _ in 0..steps {
            if !goes_first {
                self.peer.notified(DATA).await?;
            }
            self.count += 1;
            stamp::write(&mut buffer, self.count);
            buffer = self.target.put_notify(0, buffer, DATA).await?;
            if goes_first {
                self.peer.notified(DATA).await?;
            }
        }
        self.buffer = Some(buffer);
        Ok(())
    }
}

pub async fn notify(world: &World, size: usize) -> Result<Figure> {
    let (ours, target) = exchange(world, world.buf(size)?).await?;
    let (peer, buffer) = (world.peer(1 - world.rank())?, Some(stamp::buffer(world, size, 0)?));
    let (figure, steps) =
        ns_per_step(world, &mut Notify { peer, target, buffer, count: 0 }).await?;
    stamp::check(world, &ours.revoke().await?, steps)?;
    Ok(figure.per(2))
}

/// One buffer goes back and forth, as on MPI's side. Rank 0 stamps it odd and rank 1 even.
struct Pingpong {
    peer: Peer,
    buffer: Option<Buf<u8>>,
    count: u64,
    sum: u64,
}

impl Steps for Pingpong {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let (mut buffer, goes_first) = (take(&mut self.buffer)?, self.peer.rank() == 1);
        for _ in 0..steps {
            self.count += 2;
            if goes_first {
                stamp::write(&mut buffer, self.count - 1);
                buffer = self.peer.send(DATA, buffer).await?;
            }
            buffer = self.peer.recv_into(DATA, buffer).await?.into_buffer();
            self.sum = self.sum.wrapping_add(stamp::read(&buffer));
            if !goes_first {
                stamp::write(&mut buffer, self.count);
                buffer = self.peer.send(DATA, buffer).await?;
            }
        }
        self.buffer = Some(buffer);
        Ok(())
    }
}

pub async fn pingpong(world: &World, size: usize) -> Result<Figure> {
    let buffer =
        if world.rank() == 0 { stamp::buffer(world, size, 0)? } else { world.buf(size)? };
    let mut kernel =
        Pingpong { peer: world.peer(1 - world.rank())?, buffer: Some(buffer), count: 0, sum: 0 };
    let (figure, steps) = ns_per_step(world, &mut kernel).await?;
    let received = (1..=steps).map(|step| stamp::expected(size, 2 * step - world.rank() as u64));
    ensure(kernel.sum == received.fold(0, u64::wrapping_add), "a message had the wrong stamp")?;
    stamp::check(world, &take(&mut kernel.buffer)?, 2 * steps)?;
    Ok(figure.per(2))
}
