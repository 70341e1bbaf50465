"""Matmul and attention, with the tiles of a real device, against PyTorch in float64."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional
from torch.testing import assert_close

from nextok import spec
from nextok.engines.cuda.kernels import pack
from nextok.engines.cuda.kernels.attention import attend
from nextok.engines.cuda.kernels.matmul import matmul
from nextok.engines.cuda.kv_cache import KVCache, PageTable
from nextok.engines.cuda.weights import Attention, Linear, Norm
from nextok.engines.pytorch.layers import ACTIVATIONS


@settings(max_examples=40)
@given(
    rows=st.sampled_from([1, 1, 2, 5, 17, 65]),
    inputs=st.sampled_from([1, 5, 32, 130, 577]),
    outputs=st.sampled_from([1, 7, 16, 35]),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
    norm=st.sampled_from([None, "rms", "layer"]),
    activation=st.sampled_from([None, *ACTIVATIONS]),
    flags=st.tuples(st.booleans(), st.booleans(), st.booleans()),
    multiprocessors=st.sampled_from([1, 132]),
)
def test_matmul(device, rows, inputs, outputs, dtype, norm, activation, flags, multiprocessors):
    gated, biased, accumulate = flags[0] and bool(activation), *flags[1:]
    check_matmul(
        device, rows, inputs, outputs, dtype, norm, activation, gated, biased, accumulate,
        multiprocessors,
    )  # fmt: skip


@pytest.mark.parametrize("norm", [None, "rms", "layer"])
def test_a_row_longer_than_a_tile(device, norm):
    check_matmul(device, 1, 4100, 9, torch.bfloat16, norm, "silu", True, True, True, 132)


def check_matmul(
    device, rows, inputs, outputs, dtype, norm, activation, gated, biased, accumulate, programs
):
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape, device=device)

    x, before, sums = random(rows, inputs) + 3, random(rows + 1, outputs), outputs * (1 + gated)
    weight, bias = (random(sums, inputs) / inputs**0.5).to(dtype), random(sums) if biased else None
    gain, shift = random(inputs), random(inputs) if norm == "layer" else None
    linear = Linear(weight, bias, norm and Norm(gain, shift, 1e-5), activation, gated, 0.5)
    out = before.clone()
    matmul(linear, x, out[:rows], programs, accumulate)

    y = x.double()
    if norm == "rms":
        y = functional.rms_norm(y, [inputs], gain.double(), 1e-5)
    elif norm:
        y = functional.layer_norm(y, [inputs], gain.double(), shift.double(), 1e-5)
    y = y @ weight.double().T * 0.5 + (bias if biased else 0)
    y = ACTIVATIONS.get(activation, torch.clone)(y[:, :outputs]) * (y[:, outputs:] if gated else 1)
    rounded = dtype == torch.bfloat16 and rows > 4  # a few rows' inputs stay float32
    tolerance = (2e-2 if rounded else 2e-5) * max(y.abs().max().item(), 1)
    assert_close(out[:rows].double(), y + before[:rows] * accumulate, rtol=0, atol=tolerance)
    assert torch.equal(out[rows], before[rows])


@pytest.mark.parametrize("splits", [1, 16])
@pytest.mark.parametrize("width", [5, 160])  # 128 keys at a time, and 16
def test_attention_over_scattered_pages(device, width, splits):
    torch.manual_seed(0)
    lengths, reach = [1, 17, 129, 600], 20
    cache = KVCache(1, (2, 1, width), torch.float32, device)
    page_tables = [PageTable()] * len(lengths)
    for start in range(0, max(lengths), 16):  # a page each in turn
        counts = [min(max(length - start, 0), 16) for length in lengths]
        page_tables = [*map(cache.extend, page_tables, counts)]
    slots = cache.values[0].fill_(torch.nan)  # what nobody wrote must not matter
    own = [torch.randn(length, 2, 1, width, device=device) for length in lengths]
    for page_table, values in zip(page_tables, own, strict=True):
        slots[page_table.slots()[:-1]] = values[:-1]
    queries = torch.randn(len(lengths), 2, width, device=device)
    projected = torch.cat([queries.flatten(1), torch.stack([each[-1].ravel() for each in own])], 1)
    bias = torch.randn(2, 2 * reach + 1, device=device)

    attention = Attention(spec.Attention(2, 1, width, 0.3, False, False), 0, bias=bias)
    metadata = pack(page_tables, [0] * 4, [None] * 4, 4, 1).to(device)
    mixed = attend(attention, projected, slots, metadata, None, splits, 132)

    for row, (page_table, values) in enumerate(zip(page_tables, own, strict=True)):
        distances = torch.arange(len(values) - 1, -1, -1, device=device).clamp(max=reach)
        scores = queries[row].double() @ values[:, 0, 0].double().T * 0.3
        expected = (scores + bias[:, reach - distances]).softmax(-1) @ values[:, 1, 0].double()
        assert_close(mixed[row].double(), expected.ravel(), rtol=0, atol=2e-5)
        assert torch.equal(slots[page_table.slots()], values)


@pytest.mark.parametrize(
    ("capability", "precision", "shapes"),
    [(90, "bf16", ["smollm2"]), (86, "bf16", ["gpt2"]), (75, "full", ["awkward"])],
)
def test_the_kernels_compile_for_real_gpus(capability, precision, shapes, tmp_path):
    """Triton itself refuses a kernel that wants more shared memory than the device has."""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    script = Path(__file__).with_name("compile_kernels.py")
    command = [sys.executable, script, str(capability), precision, *shapes]
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    kernels = [json.loads(line) for line in output.splitlines()]
    assert {"_embed", "_matmul", "_attend", "_join", "_narrow"} < {k["name"] for k in kernels}
    # Registers that spill go to the stack. The sine of a large angle needs 32 bytes of it.
    assert max(each["stack"] for each in kernels) <= 32
