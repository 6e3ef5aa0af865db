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
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        array = _held_in_place(torch, array)
    device = array.__dlpack_device__()[0]
    if device not in _HOST_DEVICES:
        raise InvalidInput(f"the array lives on a GPU or another device (DLPack's type {device}); move it to the CPU")
    try:
        return array.__dlpack__(max_version=(1, 0))
    except TypeError:
        return array.__dlpack__()


def _held_in_place(torch: Any, tensor: Any) -> Any:
    """An alias of `tensor` whose memory stays. A capsule of the tensor itself would not keep that."""
    if tensor.device.type != "cpu":
        raise InvalidInput(f"the tensor lives on a GPU or another device ({tensor.device}); move it to the CPU")
    if tensor.requires_grad:
        raise InvalidInput("the tensor requires a gradient; pass tensor.detach()")
    if tensor.layout != torch.strided or not tensor.is_contiguous():
        raise InvalidInput("the tensor is not contiguous in C order; pass a contiguous copy")
    if tensor.is_neg() or tensor.is_conj():
        raise InvalidInput("the tensor is a negated or conjugated view; pass tensor.resolve_conj().resolve_neg()")
    storage = tensor.untyped_storage()
    if tensor.numel() and (tensor.storage_offset() + tensor.numel()) * tensor.element_size() > storage.nbytes():
        raise InvalidInput("the tensor is larger than its storage, which has been resized or freed")
    # Torch refuses to resize storage that numpy has seen.
    torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage).numpy()
    # The program may give the tensor other storage, as `Module.half` does.
    return tensor.detach()


def dtype_name(dtype: object) -> str:
    """The name of a dtype of numpy or torch, or of a Python type."""
    name = str(getattr(dtype, "__name__", dtype)).strip().lower().removeprefix("torch.")
    return _ALIASES.get(name, name)


def page_numbers(numbers: Iterable[SupportsIndex], limit: int) -> list[int]:
    listed = list(islice(numbers.tolist() if hasattr(numbers, "tolist") else numbers, limit))
    if any(isinstance(number, bool) for number in listed):
        raise TypeError("pages are named by integers, and not by a mask")
    return [operator.index(number) for number in listed]
