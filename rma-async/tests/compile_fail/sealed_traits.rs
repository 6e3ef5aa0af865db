use rma_async::*;

struct Mine;

impl Source for Mine {
    type Element = u8;
}

struct Other;

impl Destination for Other {}

fn main() {}
