//! The check: multiplies the factor by its transpose, and compares that with the matrix.
//!
//! It shares neither the tasks nor the update kernels with the factorisation, where a mistake made
//! in both would cancel out.

use std::collections::HashMap;

use futures::TryFutureExt;
use futures::future::{try_join, try_join_all};
use rayon::prelude::*;
use rma_async::{Frozen, Reduction, Result};

use crate::kernels::dot;
use crate::matrix;
use crate::pool::Pool;
use crate::post::Post;
use crate::tiling::{At, Tiling};

type Tiles = HashMap<At, Frozen<f64>>;

/// |A - L Lᵀ| / |A| in the Frobenius norm, from each rank's tiles of L.
pub async fn relative(post: &Post, pool: &Pool, mut factor: Tiles) -> Result<f64> {
    let (world, tiling) = (&post.world, post.tiling);
    let mut product = matrix::zeros(world, tiling)?;
    for k in 0..tiling.side() {
        let (column, width) = (trade(post, &mut factor, k).await?, tiling.span(k).len());
        let add_column = move || {
            product.par_iter_mut().filter(|((_, j), _)| *j >= k).for_each(|(&(i, j), tile)| {
                add_product(tile, &column[&(i, k)], &column[&(j, k)], width);
            });
            product
        };
        product = pool.run(0, add_column).await;
    }
    let compare = move || {
        let mut sums: Vec<_> =
            product.par_iter().map(|(&at, tile)| (at, squares(tiling, at, tile))).collect();
        // A fixed order gives every run the same bits.
        sums.sort_unstable_by_key(|&(at, _)| at);
        [0, 1].map(|which| sums.iter().map(|(_, sums)| sums[which]).sum::<f64>())
    };
    let sums = world.buf_from(&pool.run(0, compare).await)?;
    let sums = world.allreduce(sums, Reduction::SUM).await?;
    Ok((sums[0] / sums[1]).sqrt())
}

/// Takes our tiles of column `k` out of `factor`, sends them, and adds those that we read.
async fn trade(post: &Post, factor: &mut Tiles, k: usize) -> Result<Tiles> {
    let (rank, tiling) = (post.world.rank(), post.tiling);
    let ours = tiling.owned(rank, k..k + 1).filter_map(|at| factor.remove_entry(&at));
    let mut column: Tiles = ours.collect();
    let sends = column.iter().map(|(&at, tile)| post.clone().send(at, tile.clone()));
    let read = (k..tiling.side()).map(|i| (i, k)).filter(|&at| tiling.readers(at).contains(&rank));
    let receives = read.map(|at| post.clone().receive(at).map_ok(move |tile| (at, tile)));
    let (_, theirs) = try_join(try_join_all(sends), try_join_all(receives)).await?;
    column.extend(theirs);
    Ok(column)
}

/// Adds A Bᵀ to `c`.
fn add_product(c: &mut [f64], a: &[f64], b: &[f64], width: usize) {
    for (c, a) in c.chunks_exact_mut(b.len() / width).zip(a.chunks_exact(width)) {
        c.iter_mut().zip(b.chunks_exact(width)).for_each(|(c, b)| *c += dot(a, b));
    }
}

/// What a tile and its mirror image add to the squared norms of A - L Lᵀ and of A.
fn squares(tiling: Tiling, at: At, product: &[f64]) -> [f64; 2] {
    matrix::lower(tiling, at).fold([0.0; 2], |[error, norm], (index, row, column)| {
        let element = matrix::element(tiling.order(), row, column);
        let copies = if row == column { 1.0 } else { 2.0 };
        [error + copies * (element - product[index]).powi(2), norm + copies * element.powi(2)]
    })
}
