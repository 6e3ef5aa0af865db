import asyncio
import gc
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import rma_async as rma
from support import python, run

SLEEPERS = """
    import gc, importlib, pathlib
    run = importlib.import_module(sys.argv[1]).run
    here, there = rma.World.local(2)
    to, of = here.peer(1), there.peer(0)
    to.alloc(1).wait(), of.alloc(1).wait()  # ranks open descriptors as they meet

    def descriptors():
        gc.collect()
        return len(os.listdir("/proc/self/fd"))

    async def asleep(count):
        tasks = [asyncio.create_task(of.recv_value(tag, int)) for tag in range(count)]
        while not all("wait_for" in repr(task) for task in tasks):
            await asyncio.sleep(0.001)
        return tasks
"""


@pytest.mark.parametrize("module", ["asyncio", "uvloop"])
def test_tasks_sleep_on_one_descriptor_which_closes_with_their_loop(module):
    program = """
    async def main():
        before = descriptors()
        tasks = await asleep(100)
        assert descriptors() == before + 1
        await asyncio.to_thread(lambda: [to.send_value(tag, -tag).wait() for tag in range(100)])
        assert await asyncio.gather(*tasks) == [-tag for tag in range(100)]
        await asleep(1)  # the end of the loop cancels this

    run(main())
    before = descriptors()
    run(main())
    print(descriptors() - before)
    """
    assert run(*python(SLEEPERS + program), module) == "0\n"


@pytest.mark.parametrize("module", ["asyncio", "uvloop"])
def test_an_idle_process_sleeps(module):
    program = """
    def switches():
        files = pathlib.Path("/proc/self/task").glob("*/status")
        lines = [line for file in files for line in file.read_text().splitlines()]
        return sum(int(line.split()[1]) for line in lines if line.startswith("voluntary_ctxt"))

    async def main():
        await asleep(1)
        await asyncio.sleep(0.2)
        before = switches()
        await asyncio.sleep(0.5)
        print(switches() - before)

    run(main())
    """
    assert int(run(*python(SLEEPERS + program), module)) < 20


async def test_a_task_that_nobody_holds_is_still_woken(local):
    finished = asyncio.Event()

    async def serve():
        await local.user.notified(0)
        finished.set()

    asyncio.create_task(serve())
    await asyncio.sleep(0.02)
    gc.collect()
    local.owner.notify(0)
    await finished.wait()


async def test_operations_that_are_always_ready_let_other_tasks_run(local):
    box, other = await local.owner.alloc(8), asyncio.create_task(asyncio.sleep(0))
    for _ in range(1000):
        await box.put(0, b"12345678")
    assert other.done()


async def test_every_waiter_gets_the_result(local):
    async def wait():
        return await receive

    receive = local.user.recv(0)
    asyncio.get_running_loop().call_later(0.02, local.owner.send, 0, b"x")
    results = await asyncio.gather(wait(), wait(), asyncio.to_thread(receive.wait), asyncio.to_thread(receive.wait))
    assert all(result is receive.wait(0) for result in results)


def test_threads_poll_and_wait(local):
    receive = local.user.recv_value(0, int)
    assert not receive.done()
    for timeout in 0, -1, 0.01:
        with pytest.raises(TimeoutError):
            receive.wait(timeout)
    threading.Timer(0.02, local.owner.send_value, (0, 3)).start()  # it needs the GIL
    assert receive.wait(float("inf")) == 3 and receive.done()

    _region, remote = local.open(np.zeros(1, np.int64))
    with ThreadPoolExecutor(4) as threads:
        assert sorted(threads.map(lambda _: remote.fetch_add(0, 1).wait(), range(2000))) == list(range(2000))


def test_ctrl_c_interrupts_a_wait_and_loses_nothing(local):
    receive = local.user.recv_value(0, int)
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
        receive.wait()
    local.owner.send_value(0, 3)
    assert receive.wait() == 3


def test_ctrl_c_interrupts_an_await():
    program = """
        async def main():
            threading.Timer(0.05, os.kill, (os.getpid(), 2)).start()
            await listener.accept()
        listener = rma.Endpoint().listen("127.0.0.1:0")
        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            print("interrupted")
    """
    assert run(*python(program)) == "interrupted\n"


def test_transfers_go_on_while_a_thread_keeps_the_gil():
    program = """
        here, there = rma.World.local(2)
        memory = bytearray(1 << 24)
        region = there.expose(memory)
        remote = here.peer(1).attach(region.token).wait()
        sys.setswitchinterval(1000)
        remote.put(0, b"x" * len(memory))  # and its array is let go meanwhile
        while not (memory[0] and memory[-1]) or here.endpoint.pending():
            pass
        print(memory.count(b"x"))
    """
    assert run(*python(program)) == f"{1 << 24}\n"


def test_flush_raises_the_error_of_a_dropped_operation(pair):
    _region, remote = pair.open(bytearray(4))
    remote.put(4, b"data")
    with pytest.raises(rma.OutOfBounds):
        pair.owner.flush().wait()
