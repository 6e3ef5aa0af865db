import ctypes
import gc
import sys
import traceback
import weakref

import numpy as np
import pytest

import rma_async as rma
from support import PRELUDE, OnlyDLPack, python, run, while_progressing


class Tagged(np.ndarray):
    """An array that takes attributes."""


class TaggedBytes(bytearray):
    pass


@pytest.fixture(autouse=True)
def no_garbage_is_left():
    yield
    assert gc.garbage == []


def test_a_cycle_through_a_result_is_collected(local):
    _region, remote = local.open(np.zeros(8))
    local.owner.send(0, np.zeros(8))
    starts = [
        lambda array: remote.get(0, array),
        lambda array: local.user.recv_into(0, array),
        lambda array: local.there.expose(array).revoke(),
    ]
    for start in starts:
        array = Tagged(8)
        array.operation = start(array)
        array.result, alive = array.operation.wait(), weakref.ref(array)
        del array
        gc.collect()
        assert alive() is None


def test_a_tensor_that_keeps_its_own_region_and_operation_is_collected(local):
    _region, remote = local.open(np.zeros(8))
    tensor = OnlyDLPack(np.zeros(8))
    tensor.region, tensor.operation = local.here.expose(tensor), remote.get(0, tensor)
    alive = weakref.ref(tensor)
    del tensor
    gc.collect()
    assert alive() is None


ARRAYS = {
    "numpy": (lambda: Tagged(8, np.uint8), lambda array: array),
    "bytearray": (lambda: TaggedBytes(8), lambda array: array),
    "ctypes": (ctypes.c_uint8 * 8, lambda array: array),
    "memoryview": (lambda: TaggedBytes(8), memoryview),
}


def recalled(operation):
    operation.cancel()
    return operation


HOLDERS = {
    "pool": lambda world, array: world.endpoint.pool(array, 8),
    "pages": lambda world, array: world.endpoint.pool(array, 8).take([0]),
    "try_alloc": lambda world, array: world.endpoint.pool(array, 8).try_alloc(1),
    "alloc": lambda world, array: world.endpoint.pool(array, 8).alloc(1),
    "allocated": lambda world, array: world.endpoint.pool(array, 8).alloc(1).wait(),
    "region": lambda world, array: world.expose(array),
    "read-only region": lambda world, array: world.expose(array, writable=False),
    "region of pages": lambda world, array: world.expose(world.endpoint.pool(array, 8).take([0])),
    "revoke": lambda world, array: world.expose(array).revoke(),
    "put": lambda world, array: world.peer(1).alloc(8).wait().put(0, array),
    "get": lambda world, array: world.peer(1).alloc(8).wait().get(0, array),
    "get of pages": lambda world, array: world.peer(1).alloc(8).wait().get(0, world.endpoint.pool(array, 8).take([0])),
    "send": lambda world, array: world.peer(1).send(0, array),
    "receive": lambda world, array: world.recv_into(0, array),
    "cancelled receive": lambda world, array: recalled(world.recv_into(0, array)),
    "collective": lambda world, array: world.broadcast(0, array),
    "cancelled collective": lambda world, array: recalled(world.broadcast(1, array)),
}


@pytest.mark.parametrize("kind", ARRAYS)
@pytest.mark.parametrize("holder", HOLDERS)
def test_an_array_that_keeps_its_own_holder_is_freed(kind, holder):
    (make, lend), worlds = ARRAYS[kind], rma.World.local(2)
    array = make()
    array.holder, alive = HOLDERS[holder](worlds[0], lend(array)), weakref.ref(array)
    if holder == "collective":
        worlds[1].broadcast(0, bytearray(8)).wait()
    del array
    gc.collect()
    # A revoke or a transfer that was under way has ended after these.
    for _ in range(2):
        worlds[0].peer(1).alloc(1).wait().flush().wait()
        gc.collect()
    assert alive() is None


def test_one_collection_frees_an_array_with_many_holders(local):
    array = Tagged(1000)
    array.pool = local.here.pool(array, 1)
    array.sets = [array.pool.take([page]) for page in range(1000)][::7]
    array.regions, alive = [local.here.expose(pages) for pages in array.sets[::2]], weakref.ref(array)
    del array
    gc.collect()
    assert alive() is None


def test_the_programs_own_collections_free_them(local):
    alive = weakref.WeakValueDictionary()
    for number in range(10_000):
        array = alive[number] = Tagged(8)
        array.pool = local.here.pool(array, 8)
    assert len(alive) < 5000


@pytest.mark.parametrize("kept", ["array", "pool", "pages", "region"])
def test_nothing_is_dropped_while_the_program_has_any_of_it(local, kept):
    array = Tagged(8)
    array[:] = 3
    array.pool = local.there.pool(array, 4)
    array.pages = array.pool.take([0])
    array.region, remote = local.open(array.pages)
    _kept, alive = getattr(array, kept, array), weakref.ref(array)
    del array
    gc.collect()
    assert remote.get_value(0).wait() == 3 and alive().pool.free == 1


def test_no_finalizer_runs_while_a_transfer_reads_the_array(stalled):
    class Spoiler(Tagged):
        def __del__(self):
            self.fill(0)

    memory, array = np.zeros(1 << 22), Spoiler(1 << 22)
    array.fill(1)
    freed = weakref.finalize(array, int)
    region = stalled.there.expose(memory)
    array.operation = while_progressing(stalled.there, stalled.owner.attach(region.token, float)).put(0, array)
    del array
    gc.collect()
    assert freed.alive
    while_progressing(stalled.there, stalled.owner.flush())
    gc.collect()
    assert not freed.alive and memory.all()


def test_a_transfer_that_is_found_again_ends_only_with_its_data(stalled):
    region, array = stalled.there.expose(np.full(8, 7.0)), Tagged(8)
    array.operation = while_progressing(stalled.there, stalled.owner.attach(region.token, float)).get(0, array)
    alive = weakref.ref(array)
    del array
    gc.collect()
    assert not alive().operation.done()
    assert while_progressing(stalled.there, alive().operation).tolist() == [7] * 8


def test_a_region_is_revoked_before_its_array_is_finalized(pair):
    seen = []

    class Closing(Tagged):
        def __del__(self):
            seen.append(self.region.revoke().wait())

    array = Closing(8)
    array.region, remote = pair.open(array)
    del array
    while not seen:
        gc.collect()
        pair.owner.alloc(1).wait()
    assert seen == [None]
    with pytest.raises(rma.Revoked):
        remote.put_value(0, 1.0).wait()


def test_a_collected_receive_loses_no_message(pair):
    array = Tagged(8)
    array.receive = pair.user.recv_into(0, array)
    pair.owner.send(0, np.full(8, 5.0))
    pair.owner.send_value(1, 0)
    pair.user.recv_value(1, int).wait()
    del array
    gc.collect()
    assert list(np.asarray(pair.user.recv(0, float).wait().buffer)) == [5] * 8


def test_the_next_flush_raises_the_error_of_a_collected_operation(local):
    array, box = Tagged(8), local.owner.alloc(1, float).wait()
    array.operation = box.put(0, array)
    del array
    gc.collect()
    with pytest.raises(rma.OutOfBounds):
        box.flush().wait()


def test_a_finalizer_that_uses_a_dropped_holder_hears_why(local):
    revived = []

    class Reviver(Tagged):
        def __del__(self):
            revived.append(self)

    array = Reviver(8)
    array.pool, array.receive = local.here.pool(array, 8), local.user.recv_into(0, array)
    del array
    gc.collect()
    assert repr(revived[0].pool) == "Pool(collected)"
    with pytest.raises(rma.Closed, match="the collector has dropped"):
        revived[0].pool.take([0])
    with pytest.raises(rma.Cancelled):
        revived[0].receive.wait()


def test_a_holder_in_other_garbage_can_be_revived_and_is_collected_later(local):
    revived = []

    class Reviver:
        def __del__(self):
            revived.append(self.pool)

    cycle, array = Reviver(), Tagged(8)
    cycle.cycle, cycle.pool, alive = cycle, local.here.pool(array, 8), weakref.ref(array)
    del cycle, array
    gc.collect()
    assert revived[0].free == 1
    alive().pool = revived.pop()
    gc.collect()
    assert alive() is None


def test_arrays_are_freed_one_after_another_and_not_within_each_other(local):
    depths = []

    class Waiter(TaggedBytes):
        def __del__(self):
            source = bytearray(1)
            local.owner.send(0, source).wait()
            source.clear()
            depths.append(len(traceback.extract_stack()))

    arrays = [Waiter(8) for _ in range(50)]
    for array in arrays:
        array.pool = local.here.pool(array, 8)
    del arrays, array
    gc.collect()
    assert len(depths) == 50 and len(set(depths)) == 1


def test_exit_while_daemon_threads_collect():
    program = """
    import gc

    class Slow(bytearray):
        def __del__(self, sleep=time.sleep):
            sleep(0.001)

    def collect(endpoint):
        while True:
            array = Slow(8)
            array.pool = endpoint.pool(array, 8)
            del array
            gc.collect(0)

    for _ in range(3):
        threading.Thread(target=collect, args=[rma.Endpoint()], daemon=True).start()
    sys.last_to_go = Slow()
    time.sleep(0.03)
    print("over")
    """
    assert run(*python(program)) == "over\n"


def test_python_finds_no_garbage_to_warn_of_at_exit():
    program = """
class Tagged(bytearray):
    pass

array = Tagged(8)
array.region = rma.Endpoint().expose(array)
"""
    assert run(sys.executable, "-X", "dev", "-c", PRELUDE + program) == ""
