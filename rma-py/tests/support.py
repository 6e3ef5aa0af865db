import os
import re
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).parents[2]
BUILT = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "debug"
PRELUDE = "import asyncio, os, sys, threading, time\nimport rma_async as rma\n"


def run(*command):
    """The output of a program that must succeed and print no error."""
    ended = subprocess.run(command, capture_output=True, text=True, timeout=100)
    assert (ended.returncode, ended.stderr) == (0, "")
    return ended.stdout


def python(program):
    return [sys.executable, "-X", "faulthandler", "-W", "ignore", "-c", PRELUDE + textwrap.dedent(program)]


def programs_of_the_docs():
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)


def while_progressing(endpoint, operation):
    while not operation.done():
        endpoint.progress()
    return operation.wait()


class OnlyDLPack:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()
