//! Rank 1 serves random ranges of a mapped file that is larger than its heap's limit.

use std::io::{BufWriter, Write};
use std::time::Instant;

use memmap2::Mmap;
use rma_async::{Endpoint, Frozen, World};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};

use super::{TOKEN, connect, take};
use crate::Result;
use crate::figure::Figure;
use crate::timing::median;

const FILE: usize = 256 << 20;
const HEAP_LIMIT: usize = FILE / 4;
const RANGES: usize = 1500;

/// Each word of the file holds its own index.
fn bytes_from(offset: usize) -> impl Iterator<Item = u8> {
    (offset as u64 / 8..).flat_map(u64::to_le_bytes).skip(offset % 8)
}

#[allow(unsafe_code, reason = "no mapping of a file is safe")]
fn mapped_file() -> Result<Mmap> {
    let mut file = BufWriter::new(tempfile::tempfile()?);
    (0..FILE as u64 / 8).try_for_each(|word| file.write_all(&word.to_le_bytes()))?;
    // SAFETY: the file has no name, so nothing else changes it.
    Ok(unsafe { Mmap::map(&file.into_inner()?) }?)
}

fn offsets(size: usize) -> Result<impl Iterator<Item = usize>> {
    let last = FILE.checked_sub(size).filter(|_| size <= HEAP_LIMIT);
    let last = last.ok_or(format!("a range has at most {HEAP_LIMIT} bytes"))?;
    let mut random = fastrand::Rng::with_seed(1);
    Ok((0..RANGES).map(move |_| random.usize(..=last) / 4096 * 4096))
}

/// Checks the two ends of a range, and gives the time since `start`.
fn lap(start: Instant, range: &[u8], offset: usize) -> Result<f64> {
    let (time, len) = (start.elapsed().as_nanos() as f64, range.len().min(64));
    let is_right =
        |at: usize| range[at..][..len].iter().copied().eq(bytes_from(offset + at).take(len));
    let is_whole = is_right(0) && is_right(range.len() - len);
    if is_whole { Ok(time) } else { Err(format!("the range at {offset} is wrong").into()) }
}

pub async fn get(world: &World, size: usize) -> Result<Figure> {
    let (offsets, endpoint) =
        (offsets(size)?, Endpoint::builder().heap_limit(HEAP_LIMIT).endpoint()?);
    let peer = connect(world, &endpoint).await?;
    if world.rank() == 1 {
        let region = endpoint.expose(Frozen::from_owner(mapped_file()?))?;
        peer.send_value(TOKEN, region.grant(&peer)?).await?;
        peer.closed().await?;
        return Ok(Figure::default());
    }
    let file = peer.attach(peer.recv_value(TOKEN).await?).await?;
    let (mut buffer, mut times) = (Some(endpoint.buf::<u8>(size)?), Vec::new());
    for offset in offsets {
        let start = Instant::now();
        let range = file.get(offset, take(&mut buffer)?).await?;
        times.push(lap(start, buffer.insert(range), offset)?);
    }
    peer.close().await?;
    Ok(Figure::ns(median(times)))
}

pub async fn socket(world: &World, size: usize) -> Result<Figure> {
    let (offsets, other) = (offsets(size)?, world.peer(1 - world.rank())?);
    if world.rank() == 1 {
        let (file, listener) = (mapped_file()?, TcpListener::bind("127.0.0.1:0").await?);
        other.send_value(TOKEN, listener.local_addr()?.port()).await?;
        let (mut socket, _) = listener.accept().await?;
        socket.set_nodelay(true)?;
        for _ in offsets {
            let offset = socket.read_u64().await? as usize;
            socket.write_all(&file[offset..][..size]).await?;
        }
        return Ok(Figure::default());
    }
    let mut socket =
        TcpStream::connect(("127.0.0.1", other.recv_value::<u16>(TOKEN).await?)).await?;
    socket.set_nodelay(true)?;
    let (mut buffer, mut times) = (vec![0; size], Vec::new());
    for offset in offsets {
        let start = Instant::now();
        socket.write_u64(offset as u64).await?;
        socket.read_exact(&mut buffer).await?;
        times.push(lap(start, &buffer, offset)?);
    }
    Ok(Figure::ns(median(times)))
}
