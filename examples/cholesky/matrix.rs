//! The matrix to factorise, and a rank's share of it.

use std::collections::HashMap;

use rayon::prelude::*;
use rma_async::{Buf, World};

use crate::job::Result;
use crate::pool::Pool;
use crate::tiling::{At, Tiling};

/// The bytes that a tile costs besides its elements, at most: padding, a channel and map entries.
const BOOKKEEPING: usize = 512;

/// An element on or below the diagonal of the matrix of order `n`.
///
/// Each diagonal element outweighs the rest of its row, so the matrix is positive definite. The rest
/// are from 0.5 to 1 in size, so no update is small enough to go missing unnoticed.
pub fn element(n: usize, row: usize, column: usize) -> f64 {
    if row == column {
        return n as f64;
    }
    // The output function of SplitMix64.
    let mut bits = ((row * n + column) as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^= bits >> 31;
    let size = 0.5 + (bits >> 12) as f64 / (1u64 << 53) as f64;
    if bits & 1 == 0 { size } else { -size }
}

/// Refuses a share that cannot fit, before it has filled the host's memory tile by tile.
pub fn check_room(world: &World, tiling: Tiling) -> Result<()> {
    let limit = world.endpoint().stats().heap_limit();
    // The check of the result needs a second tile beside each.
    let cost =
        |at| (tiling.elements(at) * size_of::<f64>()).checked_add(BOOKKEEPING)?.checked_mul(2);
    let mut ours = tiling.owned(world.rank(), 0..tiling.side());
    match ours.try_fold(limit, |room, at| room.checked_sub(cost(at)?)) {
        Some(_) => Ok(()),
        None => Err(format!(
            "a matrix of order {} in tiles of {} is too large for a heap of {limit} bytes; \
             raise RMA_HEAP_LIMIT or use more ranks",
            tiling.order(),
            tiling.span(0).len()
        )
        .into()),
    }
}

/// This rank's tiles, zeroed.
pub fn zeros(world: &World, tiling: Tiling) -> rma_async::Result<HashMap<At, Buf<f64>>> {
    let ours = tiling.owned(world.rank(), 0..tiling.side());
    ours.map(|at| Ok((at, world.buf(tiling.elements(at))?))).collect()
}

/// This rank's tiles of the matrix, each row by row, with zeros above the diagonal.
pub async fn generate(world: &World, tiling: Tiling, pool: &Pool) -> Result<HashMap<At, Buf<f64>>> {
    let mut tiles = zeros(world, tiling)?;
    let fill = move || {
        tiles.par_iter_mut().for_each(|(&at, tile)| {
            lower(tiling, at).for_each(|(index, row, column)| {
                tile[index] = element(tiling.order(), row, column);
            });
        });
        tiles
    };
    Ok(pool.run(0, fill).await)
}

/// The index in a tile, the row and the column of each element that is not above the diagonal.
pub fn lower(tiling: Tiling, (i, j): At) -> impl Iterator<Item = (usize, usize, usize)> {
    let all = tiling.span(i).flat_map(move |row| tiling.span(j).map(move |column| (row, column)));
    let numbered = all.enumerate().map(|(index, (row, column))| (index, row, column));
    numbered.filter(|(_, row, column)| column <= row)
}
