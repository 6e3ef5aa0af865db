//! Multiplies two matrices that are spread over the ranks, in the style of Global Arrays.
//!
//! A shared counter deals out the tiles of the product. For each, a rank gets the rows of `A` and the columns of `B` that it
//! needs, from whichever ranks have them, and puts the tile where it belongs.

use rma_async::World;
use rma_async::array::{Counter, GlobalArray};

const ORDER: usize = 300;
const TILE: usize = 50;
const TILES: usize = ORDER / TILE;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn a(row: usize, column: usize) -> f64 {
    ((row + 2 * column) % 7) as f64
}

fn b(row: usize, column: usize) -> f64 {
    ((3 * row + column) % 5) as f64
}

/// The row and the column of each element of this rank's block.
fn indices(matrix: &GlobalArray<f64, 2>) -> impl Iterator<Item = (usize, usize)> + use<> {
    let [rows, columns] = matrix.block();
    rows.flat_map(move |row| columns.clone().map(move |column| (row, column)))
}

async fn matrix(world: &World, element: fn(usize, usize) -> f64) -> Result<GlobalArray<f64, 2>> {
    let mut matrix = GlobalArray::new(world, [ORDER, ORDER]).await?;
    indices(&matrix).zip(matrix.iter_mut()).for_each(|((i, j), value)| *value = element(i, j));
    Ok(matrix)
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<()> {
    let world = World::init_or_spawn(2).await?;
    let left = matrix(&world, a).await?.open_read_only().await?;
    let right = matrix(&world, b).await?.open_read_only().await?;
    let product = GlobalArray::new(&world, [ORDER, ORDER]).await?.open().await?;

    let (tasks, strip) = (Counter::new(&world).await?, |tile| tile * TILE..(tile + 1) * TILE);
    let (mut rows, mut columns) = (world.buf(TILE * ORDER)?, world.buf(ORDER * TILE)?);
    while let task = tasks.draw().await? as usize
        && task < TILES * TILES
    {
        let (down, across) = (strip(task / TILES), strip(task % TILES));
        let getting_rows = left.patch([down.clone(), 0..ORDER]).await?.get(rows);
        let getting_columns = right.patch([0..ORDER, across.clone()]).await?.get(columns);
        (rows, columns) = (getting_rows.await?, getting_columns.await?);
        let dot = |at: usize| {
            (0..ORDER).map(|k| rows[at / TILE * ORDER + k] * columns[k * TILE + at % TILE]).sum()
        };
        let tile: Vec<f64> = (0..TILE * TILE).map(dot).collect();
        drop(product.patch([down, across]).await?.put(&tile)); // the close waits for it
    }

    let product = product.close().await?;
    let expected = |(i, j)| (0..ORDER).map(|k| a(i, k) * b(k, j)).sum::<f64>();
    if !indices(&product).map(expected).eq(product.iter().copied()) {
        return Err("the product is wrong".into());
    }
    let is_first = world.rank() == 0;
    world.close().await?;
    if is_first {
        println!("the product of two matrices of order {ORDER} is right");
    }
    Ok(())
}
