import asyncio
import contextlib
import os
import threading
import time

import numpy as np
import pytest

import rma_async as rma
from support import while_progressing

NETWORKS = [{}, {"frames_only": True}, {"mapped": True}]


@pytest.mark.parametrize("options", NETWORKS)
@pytest.mark.parametrize("kind", ["put", "get", "send", "recv_into", "allreduce", "broadcast"])
def test_nothing_touches_the_array_of_a_cancelled_task(options, kind):
    async def trial(seed):
        here, there = rma.World.simulated(2, seed, **options)
        ours, theirs = np.ones(1 << 21, np.int32), there.buf(1 << 21, "int32")
        region = there.expose(theirs)
        remote, other = await here.peer(1).attach(region.token, "int32"), np.ones_like(ours)
        operation, counterpart = {
            "put": lambda: (remote.put(0, ours), there.flush()),
            "get": lambda: (remote.get(0, ours), there.flush()),
            "send": lambda: (here.peer(1).send(0, ours), there.recv_into(0, other)),
            "recv_into": lambda: (here.recv_into(0, ours), there.peer(0).send(0, other)),
            "allreduce": lambda: (here.allreduce(ours), there.allreduce(other)),
            "broadcast": lambda: (here.broadcast(seed % 2, ours), there.broadcast(seed % 2, other)),
        }[kind]()
        for _ in range(seed * seed // 2):
            here.endpoint.progress(), there.endpoint.progress()
        await asyncio.gather(task := asyncio.ensure_future(operation), cancel(task), return_exceptions=True)
        ours[:] = 1000
        if kind == "recv_into" and task.cancelled():
            assert np.array_equal((await here.recv(0, "int32")).buffer, other)
        here.peer(1).send(0, other[:1].copy())
        with contextlib.suppress(rma.Cancelled, rma.Mismatch):
            await counterpart
        await here.flush()
        assert (ours == 1000).all() and other.max() < 1000 and np.asarray(await region.revoke()).max() < 1000
        return task.cancelled()

    async def cancel(task):
        while task.cancel():
            await asyncio.sleep(0)

    assert sum(asyncio.run(trial(seed)) for seed in range(8)) >= 3


@pytest.mark.parametrize("kind", ["put", "get", "send", "recv_into"])
async def test_a_timeout_waits_for_no_stopped_peer(stalled, kind):
    region, memory = stalled.there.expose(bytearray(1 << 24)), bytearray(1 << 24)
    remote = while_progressing(stalled.there, stalled.owner.attach(region.token))
    stalled.user.send(0, bytes(1 << 24))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.02):
            await getattr(remote if kind in ("put", "get") else stalled.owner, kind)(0, memory)
    memory.clear()


@pytest.mark.parametrize("transport", ["shm", "tcp", "simulated"])
async def test_a_timeout_ends_a_collective_that_a_rank_never_enters(transport):
    here, there = rma.World.simulated(2, 0) if transport == "simulated" else rma.World.local(2, transport=transport)
    ours = np.ones(1 << 20)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(here.allreduce(ours), 0.02)
    ours[:] = 1000
    with pytest.raises(rma.Mismatch, match="rank 0"):
        await there.allreduce(np.ones(1 << 20))
    assert (ours == 1000).all()


def test_cancel_ends_a_collective():
    here, _there = rma.World.local(2)
    broadcast = here.broadcast(1, memory := bytearray(1 << 20))
    broadcast.cancel()
    with pytest.raises(rma.Cancelled):
        broadcast.wait()
    memory.clear()


def test_a_closed_coroutine_leaves_its_array_alone():
    here, there = rma.World.simulated(2, 0)
    region, into = there.expose(b"x" * (1 << 22), writable=False), bytearray(1 << 22)
    get = here.peer(1).attach(region.token).wait().get(0, into)
    get.close()
    into.clear()


@pytest.mark.parametrize("is_lost_first", [False, True])
@pytest.mark.parametrize("kind", ["put", "get", "send", "recv_into", "broadcast", "revoke"])
def test_a_cancelled_task_hears_if_a_lost_peer_may_still_reach_its_array(kind, is_lost_first):
    async def trial(seed):
        here, there = rma.World.simulated(2, seed)
        ours, peer, region = bytearray(1 << 22), here.peer(1), there.expose(bytearray(1 << 22))
        remote, lent = await peer.attach(region.token), here.expose(ours)
        await there.peer(0).attach(lent.token)
        there.peer(0).send(0, bytes(1 << 22))
        await there.peer(0).send_value(1, 0), await peer.recv_value(1, int)
        owner = {"put": remote, "get": remote, "broadcast": here}.get(kind, peer)
        task = asyncio.create_task(lent.revoke() if kind == "revoke" else getattr(owner, kind)(0, ours))
        task.cancel()
        if not is_lost_first:
            await asyncio.sleep(0)
        peer.disconnect()
        await asyncio.wait([task])
        assert task.cancelled() or "quarantined" in str(task.exception())
        return task.cancelled()

    # With some seeds the network has yet to take the operation.
    assert sum(asyncio.run(trial(seed)) for seed in range(8)) < 8


@pytest.mark.parametrize("seed", range(4))
def test_a_task_that_is_cancelled_in_a_revoke_waits_for_it(seed):
    async def main():
        here, there = rma.World.simulated(2, seed)
        region = here.expose(memory := bytearray(1 << 22))
        put = (await there.peer(0).attach(region.token)).put(0, b"x" * len(memory))
        task = asyncio.create_task(region.revoke())
        task.cancel()
        await asyncio.wait([task])
        memory[:] = bytes(len(memory))
        with contextlib.suppress(rma.Revoked):
            await put
        assert task.cancelled() and not any(memory)

    asyncio.run(main())


@pytest.mark.parametrize("into", [None, bytearray(1 << 20)], ids=["recv", "recv_into"])
async def test_a_cancelled_receive_loses_no_message(pair, into):
    def receive():
        return pair.user.recv(0) if into is None else pair.user.recv_into(0, into)

    for turn in range(30):
        data = bytes([turn]) * (1 << 20 if turn % 2 else 8)
        task = asyncio.create_task(receive())
        send = pair.owner.send(0, data)
        for _ in range(turn // 2):
            await asyncio.sleep(0)
        task.cancel()
        await asyncio.wait([task])
        if task.cancelled() and into is not None:
            into[:] = b"\xff" * len(into)  # the message must not be waiting in here
        message = await pair.user.recv(0) if task.cancelled() else task.result()
        assert bytes(message.buffer)[: len(message)] == data
        await send


async def test_a_cancelled_task_gives_its_pages_back_to_the_pool(stalled):
    region, pool = stalled.there.expose(bytearray(b"x" * (1 << 20))), stalled.here.pool(bytearray(1 << 20), 1 << 16)
    remote = while_progressing(stalled.there, stalled.owner.attach(region.token))
    pages = pool.take(range(16))
    with pytest.raises(TimeoutError):
        async with asyncio.timeout(0.02):
            await remote.get(0, pages)
    assert pool.free == 16
    while_progressing(stalled.there, stalled.owner.flush())


def test_a_cancelled_transfer_ends_once_its_memory_is_safe(stalled):
    region, into = stalled.there.expose(bytearray(b"x" * (1 << 24))), bytearray(1 << 24)
    get = while_progressing(stalled.there, stalled.owner.attach(region.token)).get(0, into)
    get.cancel()
    with pytest.raises(rma.Cancelled):
        while_progressing(stalled.there, get)
    into.clear()


def test_cancel_wakes_a_thread_that_waits(local):
    wait = local.user.notified(0)
    threading.Timer(0.02, wait.cancel).start()
    with pytest.raises(rma.Cancelled):
        wait.wait()
    while local.there.pending():
        time.sleep(0.001)


@pytest.mark.parametrize("options", NETWORKS)
@pytest.mark.parametrize("is_box", [False, True])
def test_a_message_outlives_the_array_of_a_cancelled_receive(options, is_box):
    data, cancelled = os.urandom(1 << 22), 0
    for polls in range(40):
        here, there = rma.World.simulated(2, polls, **options)
        if is_box:
            box = here.peer(1).alloc(len(data)).wait()
            box.put(0, data).wait()
        send, into = box.deliver(0) if is_box else here.peer(1).send(0, data), bytearray(len(data))
        receive = there.recv_into(0, into)
        for _ in range(polls):
            here.endpoint.progress(), there.endpoint.progress()
        cancelled += any(into[:: 1 << 12]) and into != data
        receive.close()  # as the end of its task does
        into[:] = bytes(len(into))
        assert bytes(there.recv(0).wait().buffer) == data
        send.wait()
    assert cancelled or is_box or "mapped" in options


def test_cancel_leaves_an_operation_that_has_ended(local):
    receive = local.user.recv_value(0, int)
    local.owner.send_value(0, 3).wait()
    while local.there.pending():
        time.sleep(0.001)
    receive.cancel()
    assert receive.wait() == 3


@pytest.mark.parametrize("seed", range(10))
def test_no_cancel_stops_a_revoke(seed):
    here, there = rma.World.simulated(2, seed)
    memory = bytearray(1 << 20)
    region = there.expose(memory)
    put = here.peer(1).attach(region.token).wait().put(0, b"x" * len(memory))
    region.revoke().cancel()
    region.revoke().close()
    assert region.revoke().wait() in (memory, None)
    memory[:] = bytes(len(memory))
    with contextlib.suppress(rma.Revoked):
        put.wait()
    assert not any(memory) and region.revoke().wait() is None
