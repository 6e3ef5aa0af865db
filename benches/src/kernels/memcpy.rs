//! Rank 0 copies between two buffers of its own: what one core can do, with no library in the way.

use std::hint::black_box;

use rma_async::{Buf, World};

use super::Figure;
use super::one_sided::time_origin;
use crate::timing::Steps;
use crate::{Result, stamp};

struct Memcpy {
    from: Buf<u8>,
    to: Buf<u8>,
    count: u64,
}

impl Steps for Memcpy {
    async fn run(&mut self, steps: u64) -> Result<()> {
        let (from, to) = (&mut *self.from, &mut *self.to);
        for _ in 0..steps {
            self.count += 1;
            stamp::write(from, self.count);
            black_box(&mut *to).copy_from_slice(from);
        }
        Ok(())
    }
}

pub async fn copy(world: &World, size: usize) -> Result<Figure> {
    let kernel = Memcpy { from: stamp::buffer(world, size, 0)?, to: world.buf(size)?, count: 0 };
    let (figure, steps, kernel) = time_origin(world, kernel).await?;
    if let Some(kernel) = kernel {
        stamp::check(world, &kernel.to, steps)?;
    }
    Ok(figure)
}
