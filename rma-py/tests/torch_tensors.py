"""Torch is too large for scripts/test to install. With it in target/python, pass this file to scripts/test-python."""

import pytest
import torch

import rma_async as rma


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.bool])
def test_tensors_travel_in_place(pair, dtype):
    memory, data = torch.zeros(3, 4).to(dtype), torch.arange(8.0).to(dtype)
    region, remote = pair.open(pair.there.pool(memory, 4).take(torch.tensor([2, 0])))
    pair.owner.attach(region.token, dtype).wait().put(0, data).wait()
    assert torch.equal(memory[[2, 0]].float().ravel(), data.float())
    assert torch.equal(remote.get(4, torch.zeros(5).to(dtype)[1:]).wait().float(), data[4:].float())


def test_lent_storage_stays(local):
    module = torch.nn.Linear(2048, 2048).requires_grad_(False)
    before = module.weight.clone()
    _region, remote = local.open(module.weight)
    with pytest.raises(RuntimeError, match="not resizable"):
        module.weight.untyped_storage().resize_(0)
    module.half()
    assert torch.equal(remote.get(0, torch.empty_like(before)).wait(), before)


def test_a_tensor_of_a_buf_keeps_its_memory(local):
    buf = local.there.buf(4, torch.float32)
    tensor = torch.frombuffer(buf, dtype=torch.float32)
    _region, remote = local.open(buf)
    remote.put_value(1, 2).wait()
    assert tensor.tolist() == [0, 2, 0, 0]


def freed():
    tensor = torch.ones(4)
    tensor.untyped_storage().resize_(0)
    return tensor


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.ones(2, 2).T, "not contiguous"),
        (lambda: torch.ones(2).to_sparse(), "not contiguous"),
        (lambda: torch.ones(2, device="meta"), "another device"),
        (lambda: torch.ones(2, requires_grad=True), "detach"),
        (lambda: torch.tensor([1 + 2j]).conj().imag, "negated"),
        (freed, "larger than its storage"),
    ],
)
def test_an_unusable_tensor_is_refused(local, make, words):
    with pytest.raises(rma.InvalidInput, match=words):
        local.owner.send(0, make())


def test_a_mask_names_no_pages(local):
    with pytest.raises(TypeError, match="mask"):
        local.here.pool(bytearray(2), 1).take(torch.tensor([True, False]))
