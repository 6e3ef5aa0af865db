import asyncio
import inspect

import pytest
import uvloop

import rma_async as rma

LOOPS = {"asyncio": asyncio.run, "uvloop": uvloop.run}


def pytest_generate_tests(metafunc):
    if inspect.iscoroutinefunction(metafunc.function):
        metafunc.fixturenames.append("loop")
        metafunc.parametrize("loop", LOOPS)


def pytest_pyfunc_call(pyfuncitem):
    """Runs each `async def` test, once on each loop."""
    if inspect.iscoroutinefunction(pyfuncitem.obj):
        arguments = {name: pyfuncitem.funcargs[name] for name in inspect.signature(pyfuncitem.obj).parameters}
        LOOPS[pyfuncitem.callspec.params["loop"]](pyfuncitem.obj(**arguments))
        return True


class Pair:
    """`owner` exposes memory, and `user` reaches it. Each is the other's peer, as the other sees it."""

    def __init__(self, owner, user):
        self.owner, self.user = owner, user
        self.here, self.there = owner.endpoint, user.endpoint

    def open(self, memory, **options):
        region = self.there.expose(memory, **options)
        return region, self.owner.attach(region.token, region.dtype).wait()


def connected(**settings):
    listener = rma.Endpoint(**settings).listen("127.0.0.1:0")
    return Pair(rma.Endpoint(**settings).connect(listener.address).wait(), listener.accept().wait())


def ranks(worlds):
    return Pair(worlds[0].peer(1), worlds[1].peer(0))


PAIRS = {
    "shm-ranks": lambda: ranks(rma.World.local(2)),
    "shm-connection": lambda: connected(),
    "tcp-connection": lambda: connected(transport="tcp"),
    "simulated": lambda: ranks(rma.World.simulated(2, 1)),
}


@pytest.fixture(params=PAIRS)
def pair(request):
    return PAIRS[request.param]()


@pytest.fixture
def local():
    """Two ranks that have met, so that using them opens no descriptor."""
    pair = PAIRS["shm-ranks"]()
    for peer in pair.owner, pair.user:
        peer.alloc(1).wait()
    return pair


@pytest.fixture
def stalled():
    """A pair whose owner answers only while `there.progress` is called."""
    there = rma.Endpoint(progress_place="manual", transport="tcp")
    listener = there.listen("127.0.0.1:0")
    connect, accept = rma.Endpoint().connect(listener.address), listener.accept()
    while not (accept.done() & connect.done()):
        there.progress()
    return Pair(connect.wait(), accept.wait())
