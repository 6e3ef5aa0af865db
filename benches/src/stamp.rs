//! Marks each operation's data, so that a kernel can show afterwards that the work was done.

use rma_async::{Buf, World};

use crate::Result;

/// Writes `count` at the start, as far as it fits, and its low byte at the end of anything longer.
#[inline(always)]
pub fn write(data: &mut [u8], count: u64) {
    match data.split_first_chunk_mut() {
        Some((head, rest)) => {
            *head = count.to_le_bytes();
            if let Some(last) = rest.last_mut() {
                *last = count as u8;
            }
        }
        None => data.copy_from_slice(&count.to_le_bytes()[..data.len()]),
    }
}

/// A number that depends on every byte that `write` writes.
#[inline(always)]
pub fn read(data: &[u8]) -> u64 {
    match data.split_first_chunk() {
        Some((head, rest)) => {
            u64::from_le_bytes(*head).wrapping_add(rest.last().map_or(0, |&last| last.into()))
        }
        None => data.iter().rev().fold(0, |sum, &byte| sum << 8 | u64::from(byte)),
    }
}

/// What `read` gives for `size` bytes stamped with `count`.
pub fn expected(size: usize, count: u64) -> u64 {
    let mut ends = [0; 9];
    let ends = &mut ends[..size.min(9)];
    write(ends, count);
    read(ends)
}

/// `size` bytes of a pattern, stamped with `count`.
pub fn buffer(world: &World, size: usize, count: u64) -> Result<Buf<u8>> {
    let mut data = world.buf(size)?;
    data.iter_mut().enumerate().for_each(|(index, byte)| *byte = (index % 251) as u8);
    write(&mut data, count);
    Ok(data)
}

/// Checks every byte of `data` against `buffer`.
pub fn check(world: &World, data: &[u8], count: u64) -> Result<()> {
    ensure(
        *data == *buffer(world, data.len(), count)?,
        "the data is not that of the last operation",
    )
}

pub fn ensure(holds: bool, otherwise: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(format!("check failed: {otherwise}").into()) }
}
