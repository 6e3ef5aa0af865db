//! What `rma-bench` does with no kernel: a table by size, in the style of the OSU benchmarks.

mod bar;
mod model;
mod text;

use rma_async::World;

use crate::Result;
use crate::kernels::{Kernel, Options};
use crate::units::show_size;
use bar::Bar;
use text::Column;

/// Each with its heading and its smallest size.
const BY_SIZE: [(Kernel, &str, usize); 5] = [
    (Kernel::PutLat, "put", 1),
    (Kernel::GetLat, "get", 1),
    (Kernel::Accumulate, "accumulate", 8),
    (Kernel::Notify, "notify", 1),
    (Kernel::Pingpong, "message", 1),
];
/// These are measured at one size.
const SMALL: [Kernel; 4] = [Kernel::FetchAdd, Kernel::Fence, Kernel::Pscw, Kernel::Lock];

/// Gives the lines that rank 0 prints.
pub async fn measure(world: &World, max_size: usize, options: Options) -> Result<Vec<String>> {
    let sizes = |smallest: usize| {
        (0..usize::BITS)
            .map(|power| 1 << power)
            .filter(move |size| (smallest..=max_size).contains(size))
    };
    let runs: usize = BY_SIZE.iter().map(|&(.., smallest)| sizes(smallest).count()).sum();
    let mut bar = Bar::new(runs + SMALL.len(), world.rank() == 0);
    let (mut columns, mut small) = (Vec::new(), Vec::new());
    for (kernel, name, smallest) in BY_SIZE {
        let mut points = Vec::new();
        for size in sizes(smallest) {
            points.push((size as f64, time(world, kernel, size, options, &mut bar).await?));
        }
        columns.push(Column { name, points });
    }
    for kernel in SMALL {
        small.push((kernel.to_string(), time(world, kernel, 8, options, &mut bar).await?));
    }
    Ok(text::lines(world.endpoint().transport_name(), &columns, &small))
}

async fn time(
    world: &World,
    kernel: Kernel,
    size: usize,
    options: Options,
    bar: &mut Bar,
) -> Result<f64> {
    bar.begin(&format!("{kernel} {}", show_size(size as f64)));
    let figure = kernel.figure(world, size, options).await?;
    world.barrier().await?;
    Ok(figure.value)
}
