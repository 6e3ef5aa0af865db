//! The algorithm: the tasks of a right-looking factorisation, in the order in which they are urgent.

use std::ops::Range;

use crate::flow::Flow;
use crate::job::Result;
use crate::kernels::{gemm, potrf, syrk, trsm};
use crate::tiling::Tiling;

/// Submits the tasks of `rank`. It waits only for room among them, never for a step to end.
pub async fn submit_all(flow: &mut Flow, tiling: Tiling, rank: usize) -> Result<()> {
    let mut steps = Steps { flow, tiling, rank };
    steps.solve(0).await?;
    for k in 0..tiling.side() - 1 {
        // Every rank will wait for the next column, so it goes first and travels during the rest.
        steps.update(k, k + 1..k + 2).await?;
        steps.solve(k + 1).await?;
        steps.update(k, k + 2..tiling.side()).await?;
        steps.flow.release(k);
    }
    Ok(())
}

struct Steps<'a> {
    flow: &'a mut Flow,
    tiling: Tiling,
    rank: usize,
}

impl Steps<'_> {
    /// Turns column `k`, which has had all its updates, into that of the factor.
    async fn solve(&mut self, k: usize) -> Result<()> {
        let (flow, width) = (&mut *self.flow, self.tiling.span(k).len());
        for at in self.tiling.owned(self.rank, k..k + 1) {
            if at == (k, k) {
                flow.submit(at, [], move |a, []| potrf(a, width)).await?;
            } else {
                flow.submit(at, [(k, k)], move |a, [l]| trsm(a, l, width)).await?;
            }
            flow.publish(at);
        }
        Ok(())
    }

    /// Subtracts from `columns` what column `k` of the factor contributes to them.
    async fn update(&mut self, k: usize, columns: Range<usize>) -> Result<()> {
        let (flow, width) = (&mut *self.flow, self.tiling.span(k).len());
        for at @ (i, j) in self.tiling.owned(self.rank, columns) {
            if i == j {
                flow.submit(at, [(i, k)], move |c, [a]| syrk(c, a, width)).await?;
            } else {
                flow.submit(at, [(i, k), (j, k)], move |c, [a, b]| gemm(c, a, b, width)).await?;
            }
        }
        Ok(())
    }
}
