//! The data and the computation, which know nothing of ranks.

use std::ops::Range;

/// Pixels in a row, and so entries in a summary.
pub const WIDTH: usize = 4096;
pub const TILE: usize = 128 * WIDTH;

/// A pattern with no two tiles alike.
pub fn generate(pixels: &mut [u8]) {
    for (index, pixel) in pixels.iter_mut().enumerate() {
        *pixel = ((index as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8;
    }
}

/// The pixels that are the task of `worker` among `workers`: a run of whole tiles.
pub fn share(pixels: usize, worker: usize, workers: usize) -> Range<usize> {
    let edge = |worker: usize| (pixels.div_ceil(TILE) * worker / workers * TILE).min(pixels);
    edge(worker)..edge(worker + 1)
}

/// Turns sRGB pixels into linear light, and adds each pixel to the total of its column.
pub fn develop(pixels: &[u8], light: &mut [f32], columns: &mut [u32]) {
    for (row, light) in pixels.chunks(WIDTH).zip(light.chunks_mut(WIDTH)) {
        for ((&pixel, light), column) in row.iter().zip(light).zip(&mut *columns) {
            let x = f32::from(pixel) * (1.0 / 255.0);
            // A polynomial close to the sRGB curve.
            *light = x * (0.0125 + x * (0.6822 + x * 0.3053));
            *column = column.wrapping_add(pixel.into());
        }
    }
}
