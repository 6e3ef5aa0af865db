//! Our block of a grid, in a window, and the exchange of its halos.

use std::array;
use std::time::{Duration, Instant};

use futures::future::try_join_all;
use rma_async::window::{Pscw, Window};
use rma_async::{Buf, Layout, World};

use crate::block::{Area, Block};
use crate::job::Result;
use crate::kernels::{Input, Output};

const WHOLE: &str = "a grid is not used after a sweep has failed";

pub struct Grid {
    block: Block,
    /// An epoch takes the window by value, so this is `None` during a sweep.
    window: Option<Window<f64, Pscw>>,
    /// Along an axis that is not split we are our own neighbour: these points go to these ghosts.
    wraps: Vec<(Area, Area)>,
    halos: Vec<Halo>,
    /// One for each halo, except while the gets have them.
    buffers: Vec<Buf<f64>>,
    overlap: bool,
    /// The time that sweeps have spent on anything but their kernels and their wraps.
    pub waited: Duration,
}

/// A face, an edge or a corner of another rank's block.
struct Halo {
    owner: usize,
    points: Layout<f64>,
    ghosts: Area,
}

impl Grid {
    pub async fn new(world: &World, block: Block, overlap: bool) -> Result<Self> {
        let window = Some(Window::allocate(world, block.len()).await?);
        let (mut wraps, mut halos, mut buffers) = (Vec::new(), Vec::new(), Vec::new());
        let directions = (0..27).map(|i| [i / 9 - 1, i / 3 % 3 - 1, i % 3 - 1]);
        for direction in directions.filter(|&direction| direction != [0; 3]) {
            let (owner, (points, ghosts)) = (block.neighbour(direction), border(block, direction));
            if owner == world.rank() {
                wraps.push((points, ghosts));
            } else {
                let points = Layout::subarray(&block.extents(), &points)?;
                buffers.push(world.buf(points.len())?);
                halos.push(Halo { owner, points, ghosts });
            }
        }
        Ok(Self { block, window, wraps, halos, buffers, overlap, waited: Duration::ZERO })
    }

    pub fn output(&mut self) -> Output<'_> {
        Output { block: self.block, values: self.window.as_mut().expect(WHOLE) }
    }

    /// Runs `kernel` from this grid to all of our points of `target`: to the interior while the halos
    /// travel, and then to the shell.
    pub async fn sweep(
        &mut self,
        target: &mut Grid,
        kernel: impl Fn(Input, &mut Output, &Area),
    ) -> Result<()> {
        let (block, mut window) = (self.block, self.window.take().expect(WHOLE));
        let (interior, shell) = target.block.interior_and_shell();
        let mut compute = |values: &[f64], area: &Area| {
            let start = Instant::now();
            kernel(Input { block, values }, &mut target.output(), area);
            start.elapsed()
        };
        for (points, ghosts) in &self.wraps {
            for (from, to) in block.rows(points).zip(block.rows(ghosts)) {
                window.copy_within(from, to.start);
            }
        }

        let start = Instant::now();
        // Those whose halos we get are also those who get ours.
        let neighbours = || self.halos.iter().map(|halo| halo.owner);
        let exposure = window.post_read_only(neighbours()).await?;
        let access = exposure.start(neighbours()).await?;
        let mut gets = Vec::new();
        for (halo, buffer) in self.halos.iter().zip(self.buffers.drain(..)) {
            gets.push(access.target(halo.owner).await?.select(&halo.points).get(0, buffer));
        }
        // Started now, so that the neighbours are released when the gets end, even while we compute.
        let complete = access.complete();
        let overlapped = if self.overlap { compute(&exposure, &interior) } else { Duration::ZERO };
        self.buffers = try_join_all(gets).await?;
        complete.await?;
        // The ghosts are in the window, so they cannot be written until the exposure has ended.
        let mut window = exposure.wait().await?;
        for (halo, buffer) in self.halos.iter().zip(&self.buffers) {
            for (to, row) in block.rows(&halo.ghosts).zip(buffer.chunks(halo.ghosts[2].len())) {
                window[to].copy_from_slice(row);
            }
        }
        self.waited += start.elapsed() - overlapped;

        if !self.overlap {
            compute(&window, &interior);
        }
        for slab in &shell {
            compute(&window, slab);
        }
        self.window = Some(window);
        Ok(())
    }
}

/// The points that we need of the block in `direction`, and our ghosts for them.
fn border(block: Block, direction: [isize; 3]) -> (Area, Area) {
    let ranges: [_; 3] = array::from_fn(|axis| match (direction[axis], block.points[axis]) {
        (-1, last) => (last..last + 1, 0..1),
        (0, last) => (1..last + 1, 1..last + 1),
        (_, last) => (1..2, last + 1..last + 2),
    });
    (ranges.clone().map(|(points, _)| points), ranges.map(|(_, ghosts)| ghosts))
}
