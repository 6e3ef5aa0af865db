import asyncio
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rma_async as rma
from support import BUILT, programs_of_the_docs, run


async def collectives(world):
    rank, ranks = world.rank, np.arange(world.size)
    await world.barrier()
    assert await world.broadcast(1, bytearray([rank] * 3)) == b"\1\1\1"
    assert (await world.allreduce(np.full(1 << 16, rank + 0.5)) == ranks.sum() + 1.5).all()
    assert await world.allreduce_value(rank, "max") == 2
    assert np.array_equal(await world.allgather(np.array([rank])), ranks)
    assert np.array_equal(await world.alltoall(10 * rank + ranks), 10 * ranks + rank)
    assert await world.scatter(2, b"abc" if rank == 2 else None, bytearray(1)) == b"abc"[rank : rank + 1]
    gathered, reduced = await world.gather(0, bytes([rank])), await world.reduce(0, np.array([1 << rank]), "or")
    assert (gathered, reduced) == (None, None) if rank else (bytes(gathered), *np.asarray(reduced)) == (b"\0\1\2", 7)
    half = await world.split(rank % 2, -rank % 3)
    assert (half.rank, half.size) == [(0, 2), (0, 1), (1, 2)][rank]
    await half.close()
    await world.peer(0).send(0, bytes([rank]))
    if rank == 0:
        messages = [await world.recv(0), await world.recv_into(0, bytearray(1)), await world.recv(0)]
        assert sorted((message.source, *bytes(message.buffer)) for message in messages) == [(0, 0), (1, 1), (2, 2)]
    await world.close()
    with pytest.raises(rma.Closed):
        await world.barrier()


@pytest.mark.parametrize(
    "make", [lambda: rma.World.local(3), lambda: rma.World.local(3, transport="tcp"), lambda: rma.World.simulated(3, 5)]
)
async def test_collectives(make):
    await asyncio.gather(*map(collectives, make()))


@pytest.mark.parametrize(("launcher", "ranks"), [([], 2), ([BUILT / "rma", "run", "-n", "3", "--"], 3)])
def test_the_first_program_of_the_docs(tmp_path, launcher, ranks):
    (tmp_path / "first.py").write_text(programs_of_the_docs()[0])
    lines = sorted(run(*launcher, sys.executable, tmp_path / "first.py").splitlines())
    assert lines == [f"rank {r} has {(r - 1) % ranks}.0 from rank {(r - 1) % ranks}" for r in range(ranks)]


def test_a_world_from_an_allgather():
    parts, barrier = [None, None], threading.Barrier(2)

    def join(rank):
        def allgather(ours):
            parts[rank] = ours
            barrier.wait()
            everyone = list(parts)
            barrier.wait()
            return everyone

        world = rma.World.init_with_allgather(rank, 2, allgather)
        total = world.allreduce_value(rank + 1).wait()
        world.close().wait()
        return total

    with ThreadPoolExecutor(2) as threads:
        assert list(threads.map(join, range(2))) == [3, 3]
    with pytest.raises(ZeroDivisionError):
        rma.World.init_with_allgather(0, 1, lambda _: 1 / 0)
    with pytest.raises(rma.Error, match="returned 0 bytes"):
        rma.World.init_with_allgather(0, 1, lambda _: [])


def test_the_simulation_of_the_docs():
    names = {"asyncio": asyncio, "pytest": pytest, "rma": rma}
    exec(programs_of_the_docs()[-1], names)
    for seed in range(100):
        names["test_survivors_learn_of_a_death"](seed)


def test_a_seed_replays():
    async def history(seed):
        worlds, events = rma.World.simulated(4, seed, kill={3: 40}), []
        region = worlds[0].expose(np.zeros(1, np.int64))

        async def draw(world):
            try:
                remote = await world.peer(0).attach(region.token, int)
                for _ in range(100):
                    events.append((world.rank, await remote.fetch_add(0, 1)))
            except rma.PeerLost as error:
                events.append((world.rank, str(error)))

        await asyncio.gather(*map(draw, worlds[1:]))
        return events

    first, other, again = (asyncio.run(history(seed)) for seed in (1, 2, 1))
    assert first == again != other
    assert [rank for rank, event in first if isinstance(event, str)] == [3]
