//! Very many operations at once, to see how time and memory grow with their number.

use std::time::Instant;

use rma_async::{Operation, Peer, World};

use crate::Result;
use crate::stamp::ensure;

const TOKEN: u64 = u64::MAX;

#[derive(Clone, Copy)]
pub enum Crowd {
    Puts,
    Receives,
    Sends,
    Regions,
}

/// The most memory that this process has had, in bytes.
fn peak_memory() -> Result<f64> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).ok_or("no VmHWM")?;
    Ok(line.trim_end_matches("kB").trim().parse::<f64>()? * 1024.0)
}

async fn await_all<T>(operations: impl Iterator<Item = Operation<T>>) -> Result<Vec<T>> {
    let mut results = Vec::new();
    for operation in operations.collect::<Vec<_>>() {
        results.push(operation.await?);
    }
    Ok(results)
}

/// Receives in the reverse of the order in which the peer sends.
async fn exchange(world: &World, peer: &Peer, count: u64, receiver: usize) -> Result<()> {
    if world.rank() == receiver {
        let post = || (0..count).rev().map(|tag| peer.recv_value::<u64>(tag)).collect::<Vec<_>>();
        let early = (receiver == 0).then(post);
        world.barrier().await?;
        let values = await_all(early.unwrap_or_else(post).into_iter()).await?;
        return ensure(values.into_iter().eq((0..count).rev()), "a message went astray");
    }
    let send = || (0..count).map(|tag| peer.send_value(tag, tag)).collect::<Vec<_>>();
    let early = (receiver == 1).then(send);
    world.barrier().await?;
    await_all(early.unwrap_or_else(send).into_iter()).await.map(drop)
}

async fn puts(peer: &Peer, count: u64) -> Result<()> {
    let theirs = peer.alloc::<u64>(count as usize).await?;
    await_all((0..count).map(|at| theirs.put_value(at as usize, at))).await?;
    ensure(theirs.get_vec(0, theirs.len()).await?.into_iter().eq(0..count), "a put went astray")
}

async fn regions(world: &World, peer: &Peer, count: u64) -> Result<()> {
    if world.rank() == 1 {
        let tokens = peer.recv(TOKEN).await?;
        let remotes = await_all(tokens.iter().map(|&token| peer.attach::<u64>(token))).await?;
        await_all(remotes.iter().zip(0..).map(|(remote, at)| remote.put_value(0, at))).await?;
        return Ok(world.barrier().await?);
    }
    let regions = (0..count).map(|_| Ok(world.expose(world.buf::<u64>(1)?)?));
    let regions = regions.collect::<Result<Vec<_>>>()?;
    peer.send_slice(TOKEN, &regions.iter().map(|region| region.token()).collect::<Vec<_>>())
        .await?;
    world.barrier().await?;
    let buffers = await_all(regions.into_iter().map(|region| region.revoke())).await?;
    ensure(buffers.iter().map(|buffer| buffer[0]).eq(0..count), "a put went astray")
}

/// Gives the time and rank 0's memory for each of `count`. It runs once, since memory is not given back.
pub async fn measure(world: &World, crowd: Crowd, count: usize) -> Result<(f64, f64)> {
    let (peer, count) = (world.peer(1 - world.rank())?, count.max(1) as u64);
    world.barrier().await?;
    let (start, before) = (Instant::now(), peak_memory()?);
    match crowd {
        Crowd::Puts if world.rank() == 1 => {}
        Crowd::Puts => puts(&peer, count).await?,
        Crowd::Receives => exchange(world, &peer, count, 0).await?,
        Crowd::Sends => exchange(world, &peer, count, 1).await?,
        Crowd::Regions => regions(world, &peer, count).await?,
    }
    world.barrier().await?;
    Ok((
        start.elapsed().as_secs_f64() * 1e9 / count as f64,
        (peak_memory()? - before) / count as f64,
    ))
}
