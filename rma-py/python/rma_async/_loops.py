"""Puts tasks to sleep until their operation is woken, with one eventfd for each event loop."""

import asyncio
import itertools
from typing import TYPE_CHECKING
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from ._native import Bell


class _Sleepers:
    """The tasks that sleep on one loop. Only the loop keeps this, so the eventfd closes with it."""

    def __init__(self, loop: asyncio.AbstractEventLoop, bell: "Bell") -> None:
        # While this lives, no other loop can have the id that it is found by.
        self.loop = loop
        self.bell = bell
        self.futures: dict[int, tuple[asyncio.Future[None], BaseException | None]] = {}
        loop.add_reader(bell.fileno(), self.wake)

    def wake(self) -> None:
        for key in self.bell.answer():
            future, error = self.futures.pop(key)
            if future.done():
                continue
            if error is None:
                future.set_result(None)
            else:
                future.set_exception(error)


_by_loop: WeakValueDictionary[int, _Sleepers] = WeakValueDictionary()
_keys = itertools.count()


def park(bell_class: type["Bell"], error: BaseException | None) -> tuple["Bell", int, asyncio.Future[None]]:
    """The running loop's bell, a key, and a future for a task to yield, which ringing that key ends with `error`."""
    loop = asyncio.get_running_loop()
    sleepers = _by_loop.get(id(loop))
    if sleepers is None:
        sleepers = _by_loop[id(loop)] = _Sleepers(loop, bell_class())
    key, future = next(_keys), loop.create_future()
    sleepers.futures[key] = future, error
    # This is what `await future` does before it yields.
    future._asyncio_future_blocking = True
    return sleepers.bell, key, future
