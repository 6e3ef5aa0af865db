//! The epochs and locks of a window. As on MPI's side, nothing waits between a put and the end of its epoch.

use rma_async::window::{Fence, FenceEpoch, Locks, Pscw, Window};
use rma_async::{Buf, World};

use super::one_sided::time_origin;
use super::{Figure, take};
use crate::Result;
use crate::stamp;
use crate::timing::{Steps, ns_per_step};

struct Fences(Option<FenceEpoch<u8>>);

impl Steps for Fences {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let mut epoch = take(&mut self.0)?;
        for _ in 0..steps {
            epoch = epoch.next().await?;
        }
        self.0 = Some(epoch);
        Ok(())
    }
}

pub async fn fence(world: &World, size: usize) -> Result<Figure> {
    let window = Window::<u8, Fence>::allocate(world, size).await?;
    let mut kernel = Fences(Some(window.fence().await?));
    let (figure, steps) = ns_per_step(world, &mut kernel).await?;
    // The stamps agree only if both ranks are in the same epoch.
    let epoch = take(&mut kernel.0)?;
    drop(epoch.target(1 - world.rank()).await?.put(0, stamp::buffer(world, size, steps)?));
    stamp::check(world, &epoch.end().await?, steps)?;
    Ok(figure)
}

struct Epochs {
    window: Option<Window<u8, Pscw>>,
    peer: usize,
    buffer: Option<Buf<u8>>,
    count: u64,
}

impl Steps for Epochs {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let (mut window, mut buffer) = (take(&mut self.window)?, take(&mut self.buffer)?);
        for _ in 0..steps {
            let exposure = window.post([self.peer]).await?;
            let access = exposure.start([self.peer]).await?;
            self.count += 1;
            stamp::write(&mut buffer, self.count);
            let put = access.target(self.peer).await?.put(0, buffer);
            access.complete().await?;
            buffer = put.await?;
            window = exposure.wait().await?;
        }
        (self.window, self.buffer) = (Some(window), Some(buffer));
        Ok(())
    }
}

pub async fn pscw(world: &World, size: usize) -> Result<Figure> {
    let (window, buffer) = (Window::allocate(world, size).await?, stamp::buffer(world, size, 0)?);
    let (window, buffer, peer) = (Some(window), Some(buffer), 1 - world.rank());
    let mut kernel = Epochs { window, peer, buffer, count: 0 };
    let (figure, steps) = ns_per_step(world, &mut kernel).await?;
    stamp::check(world, &take(&mut kernel.window)?, steps)?;
    Ok(figure)
}

struct Locking<'a> {
    window: &'a Window<u8, Locks>,
    buffer: Option<Buf<u8>>,
    count: u64,
}

impl Steps for Locking<'_> {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let mut buffer = take(&mut self.buffer)?;
        for _ in 0..steps {
            let target = self.window.lock(1).await?;
            self.count += 1;
            stamp::write(&mut buffer, self.count);
            let put = target.put(0, buffer);
            target.unlock().await?;
            buffer = put.await?;
        }
        self.buffer = Some(buffer);
        Ok(())
    }
}

pub async fn lock(world: &World, size: usize) -> Result<Figure> {
    let window = Window::allocate(world, size).await?;
    let kernel =
        Locking { window: &window, buffer: Some(stamp::buffer(world, size, 0)?), count: 0 };
    let (figure, steps, _) = time_origin(world, kernel).await?;
    if world.rank() == 1 {
        stamp::check(world, &window.lock_local().await?, steps)?;
    }
    Ok(figure)
}
