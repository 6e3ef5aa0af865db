import ast
import asyncio
import os
import re
import subprocess
import sys

import pytest

import rma_async as rma
from support import BUILT, ROOT, programs_of_the_docs, run

BLOB_STORE = BUILT / "examples/blob-store"


@pytest.fixture(params=["shm", "tcp"])
def transport(request, monkeypatch):
    monkeypatch.setenv("RMA_TRANSPORT", request.param)


@pytest.fixture
def address(transport, monkeypatch):
    with subprocess.Popen(
        [BLOB_STORE, "serve", "--listen", "127.0.0.1:0"], stdout=subprocess.PIPE, text=True
    ) as server:
        address = server.stdout.readline()
        monkeypatch.setenv("BLOB_STORE_ADDRESS", address)
        yield address
        server.kill()


def test_kv_cache(transport):
    output = run(sys.executable, ROOT / "examples/python/kv_cache.py")
    aborted = re.fullmatch(r"verified: 400 requests, of which (\d+) were aborted; 512 of 512 pages free\n", output)
    assert 0 < int(aborted[1]) < 100


async def test_a_client_of_a_rust_server(address, tmp_path, capsys):
    endpoint, blob = rma.Endpoint(), os.urandom((2 << 20) + 5)
    store = rma.Client(await endpoint.connect(address))

    put = store.call({"Put": {"key": "old", "expected": len(blob)}})
    for chunk in blob[: 2 << 20], blob[2 << 20 :]:
        await store.peer.send_value(0, len(chunk), "uint64")
        await store.peer.send(0, chunk)
    await store.peer.send_value(0, 0, "uint64")
    assert await put == {"Ok": "Done"}
    run(BLOB_STORE, "get", "old", tmp_path / "copy")
    assert (tmp_path / "copy").read_bytes() == blob

    loan = store.stream({"Get": {"key": "old"}})
    chunks = [await store.peer.attach(rma.Token(words)) for words in (await anext(loan))["Ok"]["Blob"]["chunks"]]
    assert b"".join(await asyncio.gather(*(chunk.get(0, bytearray(len(chunk))) for chunk in chunks))) == blob
    del loan

    names = {"rma": rma, "endpoint": endpoint, "address": address}
    await eval(compile(programs_of_the_docs()[2], "python.md", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), names)
    assert capsys.readouterr().out == "old\n"
    assert await store.call({"Delete": {"key": "old"}}) == {"Err": {"NoSuchKey": "old"}}
    await endpoint.close()


def test_a_bad_call_is_named(address):
    store, endless = rma.Client(rma.Endpoint().connect(address).wait(), timeout=0.05), []
    endless.append(endless)
    with pytest.raises(TypeError, match="not of set"):
        store.call({1})
    with pytest.raises(rma.InvalidInput, match="nested"):
        store.call(endless)
    with pytest.raises(rma.TimedOut):
        store.call({"Put": {"key": "never sent", "expected": 1}}).wait()
    with pytest.raises(rma.Mismatch, match="Frobnicate"):
        rma.Client(store.peer).call("Frobnicate").wait()
