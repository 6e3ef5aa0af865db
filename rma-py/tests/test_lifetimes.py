import gc
import mmap
import weakref

import numpy as np
import pytest

import rma_async as rma
from support import OldDLPack, OnlyDLPack, python, run, while_progressing


@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack, OldDLPack])
def test_an_array_lives_for_just_as_long_as_a_peer_can_reach_it(pair, wrap):
    memory = np.arange(1 << 20)
    alive, pool = weakref.ref(memory), pair.there.pool(wrap(memory), 1 << 10)
    region, remote = pair.open(pool.take([1]))
    del memory, pool
    gc.collect()
    assert alive() is not None and remote.get_value(0).wait() == 1 << 10
    region.revoke().wait()
    assert alive() is None


def test_a_dropped_transfer_keeps_its_array_until_it_ends(stalled):
    memory, data = np.zeros(1 << 22), np.ones(1 << 22)
    region, alive = stalled.there.expose(memory), weakref.ref(data)
    remote = while_progressing(stalled.there, stalled.owner.attach(region.token, float))
    remote.put(0, data)
    del data, remote
    gc.collect()
    assert alive() is not None
    while_progressing(stalled.there, stalled.owner.flush())
    assert alive() is None and memory.all()


@pytest.mark.parametrize(
    ("make", "move"),
    [
        (lambda: bytearray(8), bytearray.clear),
        (lambda: mmap.mmap(-1, 8), mmap.mmap.close),
        (lambda: memoryview(bytearray(8)), memoryview.release),
    ],
)
def test_lent_memory_cannot_be_moved(local, make, move):
    memory = make()
    region, remote = local.open(memory)
    with pytest.raises(BufferError):
        move(memory)
    region.revoke().wait()
    with pytest.raises(rma.Mismatch):
        local.owner.alloc(8, float).wait().put(0, memory)
    local.owner.send(0, memory).wait()
    move(memory)


def test_a_view_outlives_its_buf_and_its_endpoint():
    endpoint = rma.Endpoint()
    view = np.asarray(endpoint.buf(1 << 20, float))
    view[:] = 2
    endpoint.close().wait()
    del endpoint
    gc.collect()
    assert view.sum() == 2 << 20


def test_a_finalizer_may_use_the_library(local):
    class Noisy(bytearray):
        def __del__(self):
            local.owner.send(1, b"freed").wait()

    local.owner.send(0, Noisy(1 << 20))
    local.user.recv(0).wait()
    receive = local.user.recv(1)
    while not receive.done():
        local.owner.flush().wait()
    assert bytes(receive.wait().buffer) == b"freed"


def test_an_exception_keeps_no_pages(local):
    pool = local.here.pool(bytearray(4), 4)

    def fail():
        pages = pool.take([0])
        operation = local.owner.alloc(1).wait().get(0, pages)
        try:
            operation.wait()
        except rma.OutOfBounds:
            return

    fail()
    assert pool.free == 1


BUSY = """
    import mmap
    worlds = rma.World.local(2, transport=sys.argv[1])
    region = worlds[1].expose(bytearray(1 << 22))
    remote = worlds[0].peer(1).attach(region.token).wait()

    class Slow(bytearray):
        def __del__(self):
            time.sleep(0.0001)

    def block():
        while True:
            remote.get(0, Slow(1 << 20)).wait()
            remote.put(0, Slow(8))
            worlds[1].peer(0).send(2, b"x")
            worlds[0].recv_into(2, mmap.mmap(-1, 8)).wait()

    async def spin():
        while True:
            try:
                await asyncio.wait_for(worlds[0].recv(0, int), 0.001)
            except TimeoutError:
                await remote.put(0, bytes(1 << 20))

    forever = worlds[0].recv(1)
    for target in block, forever.wait, lambda: asyncio.run(spin()):
        threading.Thread(target=target, daemon=True).start()
    time.sleep(0.03)
"""


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_exit_with_everything_under_way(transport):
    for _ in range(8):
        assert run(*python(BUSY + "    print('over')"), transport) == "over\n"


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_a_child_of_fork_finds_its_handles_closed_and_makes_its_own(transport):
    program = """
    async def afresh():
        here, there = rma.World.local(2)
        asyncio.get_running_loop().call_later(0.005, here.peer(1).send_value, 0, 5)
        assert await there.peer(0).recv_value(0, int) == 5

    buf = worlds[0].buf(4)
    memoryview(buf)[:] = b"kept"
    for _ in range(10):
        if (child := os.fork()) == 0:
            for use in forever.wait, lambda: remote.put(0, b"x").wait(), lambda: worlds[0].barrier().wait():
                try:
                    use()
                    sys.exit("it worked")
                except rma.Closed:
                    pass
            assert bytes(buf) == b"kept"
            asyncio.run(afresh())
            del region, remote, forever, worlds
            sys.exit()
        assert os.waitpid(child, 0)[1] == 0
    worlds[1].peer(0).send(1, b"over")
    print(bytes(forever.wait().buffer).decode())
    """
    assert run(*python(BUSY + program), transport) == "over\n"
