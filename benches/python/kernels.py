"""Kernels of the Python package, on two ranks: kernels.py KERNEL [PAGE_BYTES]. Rank 0 prints a line of JSON.

`pages-get` and `pages-put` are those of rma-bench. `put-lat` awaits an 8-byte put into the other rank's heap.
`idle` gives the share of a core that a rank uses while it awaits a message.
"""

import argparse
import asyncio
import json
import statistics
import time

import numpy as np

import rma_async as rma

POOL, MOVED, WARM_UP, ROUNDS = 4096, 1024, 3, 15
PUTS, IDLE_SECONDS = 20_000, 5
TOKEN, DATA = 1, 2


def labels(rank: int) -> np.ndarray:
    return np.uint64(rank << 56) | (np.arange(POOL, dtype=np.uint64) << np.uint64(24))


def picks(rank: int, turn: int) -> np.ndarray:
    return np.random.default_rng(2 * turn + rank).permutation(POOL)[:MOVED]


async def connect(world: rma.World) -> rma.Peer:
    endpoint, other = rma.Endpoint(), world.peer(1 - world.rank)
    if world.rank == 0:
        return await endpoint.connect(bytes((await other.recv(TOKEN)).buffer).decode())
    listener = endpoint.listen("127.0.0.1:0")
    await other.send(TOKEN, str(listener.address).encode())
    return await listener.accept()


async def request(peer: rma.Peer, pool: rma.Pool, is_put: bool, numbers: np.ndarray) -> int:
    """The clock runs from the request until the target has its pages back."""
    start = time.perf_counter_ns()
    await peer.send_value(TOKEN, 0)
    with pool.take(numbers) as pages:
        remote = await peer.attach(await peer.recv_value(TOKEN, rma.Token), "uint64")
        await (remote.put_notify(0, pages, DATA) if is_put else remote.get_notify(0, pages, DATA))
    await peer.recv_value(DATA, "int64")
    return time.perf_counter_ns() - start


async def serve(peer: rma.Peer, pool: rma.Pool, numbers: np.ndarray) -> None:
    await peer.recv_value(TOKEN, "int64")
    region = peer.endpoint.expose(pool.take(numbers))
    await peer.send_value(TOKEN, region.grant(peer))
    await peer.notified(DATA)
    (await region.revoke()).release()
    await peer.send_value(DATA, 0)


async def move_pages(world: rma.World, is_put: bool, page_bytes: int) -> float:
    rank, peer, ramp = world.rank, await connect(world), np.arange(page_bytes // 8, dtype=np.uint64)
    expected, times = labels(rank), [0] * (WARM_UP + ROUNDS)
    memory = expected[:, None] + ramp
    pool = peer.endpoint.pool(memory, len(ramp))
    for turn in range(len(times)):
        numbers = picks(rank, turn)
        await world.barrier()
        if rank == 0:
            times[turn] = await request(peer, pool, is_put, numbers)
        else:
            await serve(peer, pool, numbers)
        if rank == is_put:
            expected[numbers] = labels(1 - rank)[picks(1 - rank, turn)]
            for at in range(0, POOL, 16):
                if not (memory[at : at + 16] - ramp == expected[at : at + 16, None]).all():
                    raise RuntimeError(f"round {turn} has left wrong data")
    await peer.close()
    return statistics.median(times[WARM_UP:])


async def put_latency(world: rma.World) -> float:
    if world.rank != 0:
        return 0
    theirs, word, times = await world.peer(1).alloc(1, "uint64"), np.zeros(1, np.uint64), []
    for turn in range(WARM_UP + ROUNDS):
        word[0], start = turn, time.perf_counter_ns()
        for _ in range(PUTS):
            await theirs.put(0, word)
        times.append((time.perf_counter_ns() - start) / PUTS)
        if await theirs.load(0) != turn:
            raise RuntimeError(f"round {turn} has left wrong data")
    return statistics.median(times[WARM_UP:])


async def idle(world: rma.World) -> float:
    await world.barrier()
    if world.rank != 0:
        await asyncio.sleep(IDLE_SECONDS)
        await world.peer(0).send_value(DATA, 0)
        return 0
    start, used = time.perf_counter(), time.process_time()
    await world.peer(1).recv_value(DATA, "int64")
    return 100 * (time.process_time() - used) / (time.perf_counter() - start)


async def main(kernel: str, page_bytes: int) -> None:
    world = await rma.World.init_or_spawn(2)
    if kernel == "idle":
        size, value, unit = 0, await idle(world), "%"
    elif kernel == "put-lat":
        size, value, unit = 8, await put_latency(world), "ns"
    else:
        size, value, unit = page_bytes, await move_pages(world, kernel == "pages-put", page_bytes), "ns"
    if world.rank == 0:
        print(json.dumps({"kernel": kernel, "size": size, "value": value, "unit": unit}))
    await world.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernel", choices=["pages-get", "pages-put", "put-lat", "idle"])
    parser.add_argument("page_bytes", type=int, nargs="?", default=32768)
    arguments = parser.parse_args()
    asyncio.run(main(arguments.kernel, arguments.page_bytes))
