use rma_async::*;

fn get(selection: Selection<'_, u32>, frozen: Frozen<u32>) {
    let _get = selection.get(0, frozen);
}

fn get_accumulate(selection: Selection<'_, u32>, frozen: Frozen<u32>) {
    let _get = selection.get_accumulate(0, frozen, Reduction::SUM);
}

fn main() {}
