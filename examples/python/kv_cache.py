"""Prefill workers put paged caches into a decode worker's pool, while requests are aborted and a worker is killed."""

import asyncio
import contextlib
import multiprocessing
import random
import sys

import numpy as np

import rma_async as rma

REQUESTS, CONCURRENCY, MOST_PAGES, PAGE_LEN = 400, 4, 64, 4096
REQUEST = 0  # the tag of requests; a notification has the number of its request


def cache(request: int, pages: int) -> np.ndarray:
    """The pages of a request. No word is zero."""
    return np.arange(pages * PAGE_LEN, dtype=np.uint64).reshape(pages, PAGE_LEN) + (request << 32)


async def prefill(address: rma.Address) -> None:
    endpoint = rma.Endpoint()
    decode = await endpoint.connect(address)
    memory = np.zeros((MOST_PAGES, PAGE_LEN), np.uint64)
    pool = endpoint.pool(memory, PAGE_LEN)
    with contextlib.suppress(rma.Closed, rma.PeerLost):
        while True:
            request, *words = memoryview((await decode.recv(REQUEST, np.uint64)).buffer)
            with contextlib.suppress(rma.Revoked):  # the request has been aborted
                theirs = await decode.attach(rma.Token(words), np.uint64)
                with await pool.alloc(len(theirs) // PAGE_LEN) as ours:
                    memory[ours.numbers] = cache(request, len(ours))
                    await theirs.put_notify(0, ours, request)


def run_prefill(address: rma.Address) -> None:
    asyncio.run(prefill(address))


async def main() -> None:
    endpoint = rma.Endpoint()
    listener = endpoint.listen("127.0.0.1:0")
    spawn = multiprocessing.get_context("spawn")
    processes = [spawn.Process(target=run_prefill, args=(listener.address,), daemon=True) for _ in range(2)]
    for process in processes:
        process.start()
    workers = [await listener.accept() for _ in processes]
    memory = np.zeros((2 * CONCURRENCY * MOST_PAGES, PAGE_LEN), np.uint64)
    pool, requests, aborted = endpoint.pool(memory, PAGE_LEN), iter(range(1, REQUESTS + 1)), []

    async def ask(request: int, worker: rma.Peer, pages: rma.Pages) -> bool:
        """Whatever becomes of the request, no write lands in `pages` once this has returned."""
        region = endpoint.expose(pages)
        try:
            async with asyncio.timeout(random.uniform(0, 0.003) if request % 8 == 0 else None):
                await worker.send(REQUEST, np.array([request, *region.grant(worker).words], np.uint64))
                await worker.notified(request)
            return True
        except TimeoutError:
            return False
        except rma.PeerLost:
            workers[:] = [other for other in workers if other is not worker]
            return False
        finally:
            await region.revoke()

    async def decode() -> None:
        for request in requests:
            if request == REQUESTS // 2:
                processes[0].kill()
            with await pool.alloc(random.randint(1, MOST_PAGES)) as pages:
                if memory[pages.numbers].any():
                    sys.exit("a late write has landed")
                if not await ask(request, random.choice(workers), pages):
                    aborted.append(request)
                elif not np.array_equal(memory[pages.numbers], cache(request, len(pages))):
                    sys.exit(f"request {request} has wrong pages")
                memory[pages.numbers] = 0

    await asyncio.gather(*(decode() for _ in range(CONCURRENCY)))
    await endpoint.close()
    print(f"verified: {REQUESTS} requests, of which {len(aborted)} were aborted; {pool.free} of {len(pool)} pages free")


if __name__ == "__main__":
    asyncio.run(main())
