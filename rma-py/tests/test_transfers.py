import array
import asyncio
import ctypes
import mmap
import pickle

import numpy as np
import pytest

import rma_async as rma
from support import OldDLPack, OnlyDLPack

DTYPES = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128".split()


@pytest.mark.parametrize("length", [0, 1, 1000, 1 << 20])
async def test_put_and_get_use_the_arrays_themselves(pair, length):
    memory, data = np.zeros(length + 2, np.float32), np.arange(length, dtype=np.float32)
    region, remote = pair.open(memory)
    assert (len(remote), remote.dtype, remote.is_writable) == (length + 2, "float32", True)
    assert await remote.put(1, data) is None
    into = np.ones(length, np.float32)
    assert await remote.get(1, into) is into
    assert await region.revoke() is memory
    assert np.array_equal(into, data) and np.array_equal(memory, [0, *data, 0])
    with pytest.raises(rma.Revoked) as raised:
        await remote.put_value(0, 1)
    assert raised.value.rank == pair.owner.rank


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack, OldDLPack])
def test_every_dtype_travels_by_either_protocol(local, dtype, wrap):
    memory, data = np.zeros((3, 1, 4), dtype), np.arange(12).astype(dtype)
    region, remote = local.open(wrap(memory))
    assert remote.dtype == dtype
    remote.put(0, wrap(data)).wait()
    region.revoke().wait()
    assert np.array_equal(memory.ravel(), data)
    local.owner.send(0, wrap(data)).wait()
    received = np.asarray(local.user.recv(0, data.dtype).wait().buffer)
    assert received.dtype == dtype and np.array_equal(received, data)


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(4),
        lambda: mmap.mmap(-1, 4),
        lambda: array.array("B", bytes(4)),
        lambda: (ctypes.c_uint8 * 4)(),
        lambda: memoryview(bytearray(8))[2:6],
    ],
)
def test_memory_needs_no_numpy(local, make):
    memory = make()
    region, remote = local.open(memory)
    remote.put(0, b"data").wait()
    assert bytes(remote.get(0, make()).wait()) == b"data"
    assert bytes(region.revoke().wait()) == b"data"


async def test_notifications_follow_their_data(pair):
    memory = bytearray(4)
    _region, remote = pair.open(memory)
    put = remote.put_notify(0, b"data", 7)
    word = await pair.user.notified(7)
    assert (memory, word.tag, word.source) == (b"data", 7, pair.user.rank)
    await asyncio.gather(put, remote.get_notify(0, bytearray(4), 8), pair.owner.notify(9), pair.owner.notify(8))
    await pair.user.notified_many(8, 2)
    assert pair.user.discard_notifications(9, 10) == 1


async def test_atomics(pair):
    _region, remote = pair.open(np.zeros(2, np.int64))
    await remote.store(1, 5)
    steps = [(remote.fetch_add, -7, 5), (remote.fetch_max, 12, -2), (remote.fetch_min, 6, 12), (remote.fetch_or, 9, 6)]
    steps += [(remote.fetch_and, 10, 15), (remote.fetch_xor, 3, 10), (remote.swap, 1, 9)]
    for method, operand, was in steps:
        assert await method(1, operand) == was
    assert [await remote.compare_exchange(1, current, 4) for current in (0, 1)] == [1, 1]
    await remote.accumulate(0, np.array([2, 3]))
    await remote.accumulate(0, np.array([5, 5]), "product")
    assert (await remote.load(0), await remote.slice(1).get_value(0)) == (10, 35)


async def test_messages(pair):
    sends = [pair.owner.send(1, b"abc"), pair.owner.send(2, np.arange(1 << 18)), pair.owner.send(3, b"")]
    sends += [pair.owner.send_value(4, value) for value in (-1, 0.5, np.uint16(7))]
    sends.append(pair.owner.send_value(4, 2**64 - 1, "uint64"))
    into = np.zeros((1 << 18) + 1, int)
    message = await pair.user.recv_into(2, into)
    assert message.buffer is into and np.array_equal(into[: len(message)], np.arange(1 << 18))
    assert [bytes((await pair.user.recv(tag)).buffer) for tag in (1, 3)] == [b"abc", b""]
    values = [await pair.user.recv_value(4, dtype) for dtype in (int, float, np.uint16, "uint64")]
    assert values == [-1, 0.5, 7, 2**64 - 1]
    await asyncio.gather(*sends)


async def test_a_box_is_delivered_as_a_message(pair):
    box = await pair.owner.alloc(3, "uint32")
    await box.put_value(1, 7)
    part = box.slice(1, 2)
    with pytest.raises(rma.InvalidInput, match="slice"):
        await box.deliver(5)
    del part
    await box.deliver(5)
    assert memoryview((await pair.user.recv(5, "uint32")).buffer).tolist() == [0, 7, 0]
    with pytest.raises(rma.InvalidInput, match="delivered"):
        box.load(0)


async def test_a_region_takes_a_buf_over(pair):
    buf = pair.there.buf(2, np.int32)
    region, remote = pair.open(buf)
    await region.store(0, 4)
    for view in memoryview, np.asarray:
        with pytest.raises(BufferError, match="revoke"):
            view(buf)
    await remote.put_value(1, await region.load(0) + 1)
    assert await region.revoke() is buf
    assert memoryview(buf).tolist() == [4, 5]

    view = np.asarray(buf)  # from now on it is exposed as any array is
    region, remote = pair.open(buf)
    await remote.put_value(0, 6)
    assert view.tolist() == [6, 5]


async def test_pages_move_between_pools(pair):
    theirs, ours = np.zeros((8, 512), np.float16), np.arange(6, dtype=np.float16).repeat(512).reshape(6, 512)
    their_pool, our_pool = pair.there.pool(theirs, 512), pair.here.pool(ours, 512)
    exposed = their_pool.take(np.array([7, 0, 2], np.int32))
    region, remote = pair.open(exposed)
    with our_pool.take(np.arange(6)[::-2]) as source, await our_pool.alloc(3) as into:
        await remote.put(0, source)
        assert await remote.get(0, into) is into
        assert ours[into.numbers, 0].tolist() == [5, 3, 1] and our_pool.free == 0
    assert await region.revoke() is exposed
    assert theirs[:, -1].tolist() == [3, 0, 1, 0, 0, 0, 0, 5]
    assert (our_pool.free, their_pool.free) == (6, 5)
    del exposed
    assert their_pool.free == len(their_pool) == 8


async def test_alloc_waits_for_pages(local):
    pool = local.here.pool(bytearray(4), 2)
    held = pool.take(range(2))
    with pytest.raises(rma.Limit):
        pool.try_alloc(1)
    asyncio.get_running_loop().call_later(0.01, held.release)
    assert len(await pool.alloc(2)) == 2


def test_pages_have_one_writer(stalled):
    pages = stalled.here.pool(bytearray(4), 2).take([0])
    region = stalled.here.expose(pages, writable=False)
    with pytest.raises(rma.InvalidInput, match="still reading"):
        stalled.owner.recv_into(0, pages)
    region.revoke().wait()
    receive = stalled.owner.recv_into(0, pages)
    with pytest.raises(rma.InvalidInput, match="has these pages"):
        stalled.owner.send(0, pages)
    receive.cancel()
    with pytest.raises(rma.Cancelled):
        receive.wait()
    stalled.owner.send(0, pages).wait()
    pages.release()
    with pytest.raises(rma.InvalidInput, match="released"):
        stalled.owner.send(0, pages)


def test_addresses_tokens_and_errors_can_be_pickled(local):
    listener, region = rma.Endpoint().listen("127.0.0.1:0"), local.there.expose(b"data", writable=False)
    address, token = pickle.loads(pickle.dumps((listener.address, region.token)))
    assert {address, token} == {rma.Address(f" {listener.address}\n"), region.token}
    assert str(address)[-32:] not in repr(address) + repr(listener) and str(token.words[2]) not in repr(token)
    rma.Endpoint().connect(address).wait()
    assert local.owner.attach(token).wait().get(0, bytearray(4)).wait() == b"data"
    local.owner.disconnect()
    with pytest.raises(rma.PeerLost, match="rank 1") as raised:
        local.owner.recv(0).wait()
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (type(copy), copy.rank, copy.kind, str(copy)) == (rma.PeerLost, 1, "PeerLost", str(raised.value))
