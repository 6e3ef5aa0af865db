import itertools

import numpy as np
import pytest

import rma_async as rma
from support import OnlyDLPack


class OnGpu:
    def __dlpack_device__(self):
        return 2, 0

    def __dlpack__(self, **options):
        raise AssertionError("it must not be exported")


def frozen(array):
    array.flags.writeable = False
    return array


USES = {
    "put": lambda pair, remote, array: remote.put(0, array),
    "send": lambda pair, remote, array: pair.owner.send(0, array),
    "get": lambda pair, remote, array: remote.get(0, array),
    "recv_into": lambda pair, remote, array: pair.owner.recv_into(0, array),
    "expose": lambda pair, remote, array: pair.here.expose(array),
    "pool": lambda pair, remote, array: pair.here.pool(array, 1),
}
UNUSABLE = {
    "strided": (np.zeros(8)[::2], rma.InvalidInput, "not contiguous"),
    "reversed": (np.zeros(4)[::-1], rma.InvalidInput, "not contiguous"),
    "transposed": (np.zeros((2, 2)).T, rma.InvalidInput, "not contiguous"),
    "transposed by DLPack": (OnlyDLPack(np.zeros((2, 2)).T), rma.InvalidInput, "not contiguous"),
    "misaligned": (np.zeros(33, np.uint8)[1:].view(np.float64), rma.InvalidInput, "not aligned"),
    "on a GPU": (OnGpu(), rma.InvalidInput, "GPU"),
    "of objects": (np.array([None]), rma.Mismatch, "dtype .* not supported"),
    "big-endian": (np.zeros(4, ">f8"), rma.Mismatch, "native byte order"),
    "structured": (np.zeros(4, "i4,f4"), rma.Mismatch, "not supported"),
    "a list": ([1.0], TypeError, "list has neither"),
    "text": ("text", TypeError, "str has neither"),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("case", UNUSABLE)
def test_an_unusable_array_is_refused_with_the_reason(local, use, case):
    array, error, words = UNUSABLE[case]
    with pytest.raises(error, match=words):
        USES[use](local, local.owner.alloc(4, float).wait(), array)


@pytest.mark.parametrize("use", ["get", "recv_into", "expose", "pool"])
@pytest.mark.parametrize("wrap", [np.asarray, OnlyDLPack])
def test_a_read_only_array_is_not_written(local, use, wrap):
    with pytest.raises(rma.InvalidInput, match="read-only"):
        USES[use](local, local.owner.alloc(4, float).wait(), wrap(frozen(np.zeros(4))))


def test_a_read_only_region_is_not_written(pair):
    _region, remote = pair.open(bytearray(4), writable=False)
    with pytest.raises(rma.InvalidInput) as raised:
        remote.put(0, b"data").wait()
    assert (raised.value.kind, raised.value.rank) == ("ReadOnly", pair.owner.rank)


def test_a_wrong_dtype_is_named(pair):
    region, remote = pair.open(np.zeros(4, np.float32))
    for use in remote.put, remote.get, remote.accumulate:
        with pytest.raises(rma.Mismatch, match="dtype int32, but this needs float32"):
            use(0, np.zeros(4, np.int32))
    with pytest.raises(rma.Mismatch, match="f32"):
        pair.owner.attach(region.token, "int32").wait()
    with pytest.raises(rma.Mismatch, match="needs an integer of 32 or 64 bits, but the dtype is float32"):
        remote.fetch_or(0, 1)
    with pytest.raises(rma.Mismatch, match="'float33' is not supported"):
        pair.owner.recv(0, "float33")
    with pytest.raises(rma.InvalidInput, match='"xor" is not one of'):
        remote.accumulate(0, np.zeros(4, np.float32), "xor")


@pytest.mark.parametrize("offset", [-1, 1, 2**64 - 1, 2**64])
def test_a_range_must_lie_within_its_region(pair, offset):
    _region, remote = pair.open(bytearray(4))
    for use in remote.put, remote.get:
        with pytest.raises(rma.OutOfBounds):
            use(offset, bytearray(4)).wait()


@pytest.mark.parametrize(
    ("numbers", "error", "words"),
    [
        ([0, -1], rma.OutOfBounds, "page -1"),
        (np.array([0, -1]), rma.OutOfBounds, "page -1"),
        (np.array([0, 4]), rma.OutOfBounds, "page 4"),
        (itertools.count(), rma.OutOfBounds, "page 4"),
        ([1, 1], rma.InvalidInput, "twice"),
        (np.array([0.5]), TypeError, "integer"),
        (np.array([True, False]), TypeError, "mask"),
    ],
)
def test_bad_page_numbers_take_no_page(local, numbers, error, words):
    pool = local.here.pool(bytearray(8), 2)
    with pytest.raises(error, match=words):
        pool.take(numbers)
    assert pool.free == 4


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"transprot": "tcp"}, TypeError, 'no setting "transprot"'),
        ({"transport": "udp"}, rma.InvalidInput, "tcp"),
        ({"heap_limit": "lots"}, rma.InvalidInput, "heap_limit"),
        ({"peer_timeout": -1}, rma.InvalidInput, "peer_timeout"),
        ({"peer_timeout": "1s"}, rma.InvalidInput, "from 2s"),
        ({"progress_place": "runtime"}, rma.InvalidInput, "progress_place"),
    ],
)
def test_a_bad_setting_is_named(settings, error, words):
    with pytest.raises(error, match=words):
        rma.Endpoint(**settings)


def test_limits_and_refusals():
    endpoint = rma.Endpoint(heap_limit=1e6, peer_timeout=2.5, spin="10us")
    with pytest.raises(rma.Limit):
        endpoint.buf(2 << 20)
    with pytest.raises(rma.InvalidInput, match="rma://"):
        endpoint.connect("127.0.0.1:1")
    with pytest.raises(rma.Refused):
        endpoint.connect(str((listener := endpoint.listen("127.0.0.1:0")).address)[:-32] + "0" * 32).wait()
    with pytest.raises(rma.InvalidInput, match="not a number"):
        listener.accept().wait(float("nan"))


def test_other_slips_are_named(local):
    with pytest.raises(rma.InvalidInput, match="256 does not fit the dtype uint8"):
        local.owner.alloc(1).wait().put_value(0, 256)
    with pytest.raises(TypeError, match="pages.numbers"):
        np.asarray(local.here.pool(bytearray(1), 1).take([0]))


@pytest.mark.parametrize(
    "slip",
    [
        lambda world: world.allreduce(np.ones(4)[::2]),
        lambda world: world.allreduce(np.ones(2), "mean"),
        lambda world: world.broadcast(-1, np.ones(2)),
        lambda world: world.allgather([1]),
        lambda world: world.split(-1),
    ],
)
def test_a_refused_collective_fails_on_every_rank_and_leaves_them_in_step(slip):
    good, bad = rma.World.local(2)
    theirs, ours = good.allreduce(np.ones(2)), slip(bad)
    with pytest.raises((rma.InvalidInput, rma.OutOfBounds, TypeError), match="contiguous|mean|-1|list"):
        ours.wait()
    with pytest.raises(rma.Error, match="rank 1"):
        theirs.wait()
    assert [total.wait() for total in [good.allreduce_value(1), bad.allreduce_value(2)]] == [3, 3]


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("float16", "bfloat16"),
        ("bfloat16", "uint16"),
        ("float8_e4m3fn", "float8_e5m2"),
        ("bool", "uint8"),
        ("complex64", "float64"),
    ],
)
def test_peers_tell_dtypes_of_one_size_apart(ours, theirs):
    here, there = rma.World.local(2)
    region = here.expose(here.buf(4, ours))
    here.peer(1).send(0, here.buf(4, ours))
    gathers = here.allgather(here.buf(4, ours)), there.allgather(there.buf(4, theirs))
    for operation in there.peer(0).attach(region.token, theirs), there.recv(0, theirs), *gathers:
        with pytest.raises(rma.Mismatch, match=ours):
            operation.wait()
    assert there.recv(0, ours).wait().buffer.dtype == ours
