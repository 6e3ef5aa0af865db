use rma_async::*;

#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct Mine(u8);

impl Word for Mine {}

fn main() {}
