"""The parts of taking an array that have to ask Python objects."""

import operator
import sys
from collections.abc import Iterable
from itertools import islice
from typing import Any, SupportsIndex

from ._errors import InvalidInput

# DLPack's numbers for the CPU, and for memory of the host that CUDA or ROCm has pinned.
_HOST_DEVICES = (1, 3, 11)
_ALIASES = {"int": "int64", "float": "float64", "complex": "complex128", "bool_": "bool"}


def export(array: Any, refusal: BaseException | None) -> object:
    """The DLPack capsule of `array`, which has no buffer or has raised `refusal` when it was asked for one."""
    if not hasattr(array, "__dlpack__"):
        raise refusal or TypeError(
            f"memory must be Pages or have the buffer protocol or DLPack, and {type(array).__name__} has neither"
        )
    device = array.__dlpack_device__()[0]
    if device not in _HOST_DEVICES:
        raise InvalidInput(f"the array lives on a GPU or another device (DLPack's type {device}); move it to the CPU")
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        # `resize_` would free the memory in spite of the capsule. Torch refuses it for storage that numpy has seen.
        torch.empty(0, dtype=torch.uint8, device="cpu").set_(array.untyped_storage()).numpy()
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:
        return array.__dlpack__()


def dtype_name(dtype: object) -> str:
    """The name of a dtype of numpy or torch, or of a Python type."""
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    return "float8" if name.startswith("float8_") else _ALIASES.get(name, name)


def page_numbers(numbers: Iterable[SupportsIndex], limit: int) -> list[int]:
    return [operator.index(number) for number in islice(numbers, limit)]
