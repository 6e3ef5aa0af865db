//! The ranks that compute.

use rma_async::{Buf, Remote, RemoteBox, Result, World};

use crate::image::{TILE, WIDTH, develop, share};
use crate::timeline::Timeline;
use crate::{IMAGE, LIGHT, PASSES, SUMMARY, TIMELINE, WAYS, Way};

pub async fn run(world: &World) -> Result<()> {
    let holder = world.peer(0)?;
    let image = holder.attach::<u8>(holder.recv_value(IMAGE).await?).await?;
    let pixels = image.slice(share(image.len(), world.rank() - 1, world.size() - 1))?;
    let mut passes = Vec::new();
    for _ in WAYS {
        let (light, columns) = (holder.alloc(pixels.len()).await?, world.buf(WIDTH)?);
        passes.push(Pass { world, pixels: &pixels, light, columns, timeline: Timeline::new() });
    }
    for _ in 0..=PASSES {
        for (pass, way) in passes.iter_mut().zip(WAYS) {
            world.barrier().await?;
            pass.columns.fill(0);
            pass.timeline = Timeline::new();
            match way {
                Way::Blocking => pass.blocking().await?,
                Way::Overlapped => pass.overlapped().await?,
            }
            world.barrier().await?;
        }
    }
    for Pass { light, columns, timeline, .. } in passes {
        light.deliver(LIGHT).await?;
        // Rank 0 reads a large message straight from this buffer.
        holder.send(SUMMARY, columns).await?;
        holder.send_slice(TIMELINE, timeline.marks()).await?;
    }
    Ok(())
}

/// One run through this rank's pixels.
struct Pass<'a> {
    world: &'a World,
    pixels: &'a Remote<u8>,
    light: RemoteBox<f32>,
    columns: Buf<u32>,
    timeline: Timeline,
}

impl Pass<'_> {
    /// The length of the tile at `start`. The last may be short, and the one after it is empty.
    fn tile_len(&self, start: usize) -> usize {
        self.pixels.len().saturating_sub(start).min(TILE)
    }

    fn develop(&mut self, pixels: &[u8], light: &mut [f32]) {
        self.timeline.mark();
        develop(pixels, light, &mut self.columns);
        self.timeline.mark();
    }

    async fn blocking(&mut self) -> Result<()> {
        let (mut pixels, mut light) = (self.world.buf(TILE)?, self.world.buf(TILE)?);
        for start in (0..self.pixels.len()).step_by(TILE) {
            let len = self.tile_len(start);
            pixels = self.pixels.get(start, shorten(pixels, len)?).await?;
            self.develop(&pixels, &mut light);
            light = self.light.put(start, shorten(light, len)?).await?;
        }
        Ok(())
    }

    async fn overlapped(&mut self) -> Result<()> {
        let (mut spare_pixels, mut light) = (self.world.buf(TILE)?, self.world.buf(TILE)?);
        let mut get = self.pixels.get(0, self.world.buf(self.tile_len(0))?);
        let mut put = None;
        for start in (0..self.pixels.len()).step_by(TILE) {
            let pixels = get.await?;
            let next = (start + TILE).min(self.pixels.len());
            get = self.pixels.get(next, shorten(spare_pixels, self.tile_len(next))?);
            // Both the get of the next tile and the put of the last go on meanwhile.
            self.develop(&pixels, &mut light);
            spare_pixels = pixels;
            let earlier = put.replace(self.light.put(start, shorten(light, self.tile_len(start))?));
            light = match earlier {
                Some(earlier) => earlier.await?,
                None => self.world.buf(TILE)?,
            };
        }
        self.world.flush().await
    }
}

fn shorten<T: rma_async::Pod>(mut buffer: Buf<T>, len: usize) -> Result<Buf<T>> {
    buffer.split_off(len)?;
    Ok(buffer)
}
