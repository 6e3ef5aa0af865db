//! Heat spreads over a plate whose surroundings are at zero, by Jacobi's method.
//!
//! Each rank has a strip of rows. In each step it puts its first and last rows into its neighbours'
//! windows, each with a signal. It computes the rows between while those travel, and then the two that need a halo.

use rayon::prelude::*;
use rma_async::window::{NoEpochs, Window};
use rma_async::{Condition, Signal, World};

const ROWS: usize = 60;
const COLUMNS: usize = 1024;
const STEPS: usize = 100;

type Row = [f64; COLUMNS];
type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const COLD: Row = [0.0; COLUMNS];

fn initial(row: usize) -> Row {
    std::array::from_fn(|column| ((row * 31 + column * 17) % 101) as f64)
}

/// The next state of `row`. Its ends keep their temperature.
fn relax(above: &Row, row: &Row, below: &Row) -> Row {
    let mut next = *row;
    for i in 1..COLUMNS - 1 {
        next[i] = (above[i] + below[i] + row[i - 1] + row[i + 1]) / 4.0;
    }
    next
}

/// The whole plate on rank 0, and `None` on the others.
async fn solve(world: &World) -> Result<Option<Vec<f64>>> {
    // The last strips may be short or empty. Ours has a halo row before it and one after.
    let (rank, height) = (world.rank(), ROWS.div_ceil(world.size()));
    let rows = ROWS.min(rank * height)..ROWS.min((rank + 1) * height);
    let last = rows.len();
    let mut strip = vec![COLD];
    strip.extend(rows.clone().map(initial).chain([COLD]));
    let mut next = strip.clone();

    // Four slots: for the halos from above (side 0) and from below (side 1), in even and odd steps.
    let window = Window::<f64, NoEpochs>::allocate(world, 4 * COLUMNS).await?;
    // For each side, the number of halos that have come.
    let counts = Window::<usize, NoEpochs>::allocate(world, 2).await?;
    let arrived = counts.target(rank).await?;
    // For each: its side, its slots and counts, the row that it needs of ours, and where its row goes.
    let mut neighbours = Vec::new();
    let above = (rank > 0 && last > 0).then(|| (0, rank - 1, 1, 0));
    let below = (rows.end < ROWS).then(|| (1, rank + 1, last, last + 1));
    for (side, other, edge, halo) in above.into_iter().chain(below) {
        neighbours.push((
            side,
            window.target(other).await?,
            counts.target(other).await?,
            edge,
            halo,
        ));
    }

    for step in 0..STEPS {
        // A halo cannot be overwritten before it is read: its slot is next used two steps later, and
        // the neighbour gets there only with our row of the step between, which we put after reading.
        let slot = |side: usize| (2 * (step % 2) + side) * COLUMNS;
        for &(side, ref slots, ref count, edge, _) in &neighbours {
            slots.put_signal(slot(1 - side), &strip[edge], Signal::add(count, 1 - side, 1))?;
        }

        let inner = next.par_iter_mut().enumerate().take(last).skip(2);
        inner.for_each(|(i, row)| *row = relax(&strip[i - 1], &strip[i], &strip[i + 1]));

        for &(side, ref slots, _, _, halo) in &neighbours {
            world.peer(slots.rank())?.wait_until(&arrived, side, Condition::Above(step)).await?;
            window.part().read(slot(side), &mut strip[halo])?;
        }
        for i in [1, last].into_iter().filter(|_| last > 0) {
            next[i] = relax(&strip[i - 1], &strip[i], &strip[i + 1]);
        }
        std::mem::swap(&mut strip, &mut next);
    }

    // A gather takes as much from every rank, so short strips are padded.
    strip.resize(1 + height, COLD);
    let plate = world.gather(0, strip[1..].as_flattened()).await?;
    Ok(plate.map(|plate| plate[..ROWS * COLUMNS].to_vec()))
}

fn solve_serially() -> Vec<Row> {
    let mut plate: Vec<Row> = (0..ROWS).map(initial).collect();
    for _ in 0..STEPS {
        let padded = [&[COLD], &plate[..], &[COLD]].concat();
        plate = padded.windows(3).map(|rows| relax(&rows[0], &rows[1], &rows[2])).collect();
    }
    plate
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let world = World::init_or_spawn(2).await?; // joins a launcher's job, or starts two ranks
    let (ranks, plate) = (world.size(), solve(&world).await?);
    world.close().await?;
    if let Some(plate) = plate {
        if plate != solve_serially().as_flattened() {
            return Err("the plate differs from that of a serial run".into());
        }
        let mean = plate.iter().sum::<f64>() / plate.len() as f64;
        println!("{STEPS} steps in a world of {ranks} match a serial run: the mean is {mean:.6}");
    }
    Ok(())
}
