"""The native kernels of training, and their gradients, against PyTorch in float64."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from nextok.engines import _native as native
from nextok.engines.pytorch import fused
from nextok.engines.pytorch.layers import make_rotation, rotate

DTYPES = st.sampled_from([torch.float32, torch.bfloat16])
SIZES = st.integers(1, 70)


@pytest.fixture(autouse=True)
def _three_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    torch.manual_seed(0)
    yield
    torch.set_num_threads(before)


def check(ours, reference, *inputs):
    """The result and every gradient."""
    tolerance = 2e-2 if any(each.dtype == torch.bfloat16 for each in inputs) else 1e-5
    exact = [each.double().requires_grad_() for each in inputs]
    inputs = [each.requires_grad_() for each in inputs]
    result, expected = ours(*inputs), reference(*exact)
    outer = torch.randn_like(result)
    found = result, *torch.autograd.grad(result, inputs, outer)
    wanted = expected, *torch.autograd.grad(expected, exact, outer.double())
    for one, other in zip(found, wanted, strict=True):
        assert (one - other).abs().max() <= tolerance * (1 + other.abs().max())


@given(SIZES, st.integers(2, 70), DTYPES)
def test_rms_norm(rows, width, dtype):
    check(
        lambda x, weight: fused.RMSNorm.apply(x, weight, 1e-3, dtype),
        lambda x, weight: torch.rms_norm(x, [width], weight, 1e-3),
        torch.randn(2, rows, width, dtype=dtype),
        torch.randn(width),
    )


@given(SIZES, SIZES, DTYPES)
def test_swiglu(rows, width, dtype):
    gate, up = 5 * torch.randn(2, rows, width, dtype=dtype)
    check(fused.SwiGLU.apply, lambda gate, up: functional.silu(gate) * up, gate, up)


@given(SIZES, SIZES, DTYPES, st.sampled_from([0, 0.3]))
def test_a_residual_sum_drops_the_same_units_both_ways(rows, width, dtype, dropout):
    def ours(x, update):
        torch.manual_seed(rows)
        return fused.Residual.apply(x, update, 0.5, dropout)

    factors = ours(None, torch.ones(rows, width))
    assert set(factors.mul(2 - 2 * dropout).round(decimals=4).unique().tolist()) <= {0, 1}
    x, update = torch.randn(2, rows, width)
    check(ours, lambda x, update: x + update * factors, x, update.to(dtype))


def test_dropped_units_are_independent():
    first, second = (fused.Residual.apply(None, torch.ones(2000, 128), 1, 0.5) - 1 for _ in "ab")
    assert abs(first.mean()) < 0.01 and abs((first * second).mean()) < 0.01
    for shift in 1, 2, 16, 128:
        assert abs((first * first.flatten().roll(shift).view_as(first)).mean()) < 0.01


@given(SIZES, st.integers(2, 70), DTYPES, st.sampled_from([0, 0.1]))
def test_cross_entropy(rows, width, dtype, smoothing):
    logits, targets = 9 * torch.randn(rows, width, dtype=dtype), torch.randint(-1, width, [rows])
    exact, options = logits.double().requires_grad_(), {"ignore_index": -1, "reduction": "sum"}
    expected = functional.cross_entropy(exact, targets, label_smoothing=smoothing, **options)
    plain, spread = fused.cross_entropy_(logits, targets, smoothing)
    assert float(plain.lerp(spread, smoothing)) == pytest.approx(expected.item(), 1e-5, 1e-4)
    (gradient,) = torch.autograd.grad(expected, exact)
    assert (logits - gradient).abs().max() < (1e-5 if dtype == torch.float32 else 5e-3)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_logit_that_is_not_finite_shows_in_the_loss(value):
    logits = torch.tensor([[0, 1, value] + [0] * 20])
    assert not fused.cross_entropy_(logits, torch.tensor([0]), 0).isfinite().any()


@settings(max_examples=150)
@given(
    queries=SIZES,
    keys=st.none() | SIZES,  # None for causal self-attention
    width=st.sampled_from([2, 10, 32, 48, 80]),
    group=st.integers(1, 2),
    pairs=st.integers(0, 2),
    normed=st.booleans(),
    mask_shape=st.sampled_from([None, "by key", "by head"]),
    dtype=DTYPES,
)
def test_attention(queries, keys, width, group, pairs, normed, mask_shape, dtype):
    causal, keys, pairs = keys is None, keys or queries, width * pairs // 4 * (keys is None)
    rotation = make_rotation(torch.arange(queries), torch.rand(pairs), 1.2) if pairs else None
    inputs = {"query": torch.randn(2, queries, 2 * group, width, dtype=dtype)}
    inputs |= {name: torch.randn(2, keys, 2, width, dtype=dtype) for name in ("key", "value")}
    if mask_shape:
        shape = (2, 1, 1, keys) if mask_shape == "by key" else (1, 2 * group, queries, keys)
        inputs["mask"] = torch.randn(shape)
        inputs["mask"][..., 1::3] = -torch.inf
    if normed:
        inputs["norms"] = 0.5 + torch.rand(2, width)

    def ours(query, key, value, mask=None, norms=None):
        angles = rotation[:2] if rotation else (None, None)
        return fused.Attention.apply(query, key, value, mask, norms, *angles, 0.3, 0.1, causal)

    def reference(query, key, value, mask=0, norms=None):
        if norms is not None:
            query, key = (
                torch.rms_norm(x, [width], w, 0.1) for x, w in zip([query, key], norms, strict=True)
            )
        if rotation:
            query, key = rotate(query, rotation), rotate(key, rotation)
        key, value = (each.repeat_interleave(group, 2) for each in (key, value))
        scores = 0.3 * torch.einsum("bqhw,bkhw->bhqk", query, key) + mask
        scores = scores + torch.full([queries, keys], -torch.inf if causal else 0.0).triu(1)
        return torch.einsum("bhqk,bkhw->bqhw", scores.softmax(-1), value)

    def by_name(function):
        return lambda *values: function(**dict(zip(inputs, values, strict=True)))

    check(by_name(ours), by_name(reference), *inputs.values())


@given(st.integers(1, 6), SIZES, SIZES, DTYPES)
def test_lstm(positions, rows, width, dtype):
    first = torch.randn(2, rows, width).to(dtype).float() / 2
    memories = []

    def ours(of_input, weight):
        outputs, memory = fused.LSTM.apply(of_input, weight, *first)
        memories.append(memory)
        return outputs

    def reference(of_input, weight):
        weights = torch.eye(4 * width, dtype=torch.float64), weight
        state = first.double().split(1)
        outputs, _, memory = torch.lstm(of_input, state, weights, False, 1, 0, True, False, False)
        memories.append(memory[0])
        return outputs

    weight = torch.randn(4 * width, width) / width**0.5
    check(ours, reference, torch.randn(positions, rows, 4 * width, dtype=dtype), weight)
    assert (memories[0] - memories[1]).abs().max() < (1e-5 if dtype == torch.float32 else 0.05)


@given(st.integers(1, 6), SIZES, SIZES, DTYPES)
def test_rnn(positions, rows, width, dtype):
    first = torch.randn(1, rows, width).to(dtype).float() / 2

    def reference(of_input, weight):
        weights = torch.eye(width, dtype=torch.float64), weight
        return torch.rnn_tanh(of_input, first.double(), weights, False, 1, 0, True, False, False)[0]

    check(
        lambda of_input, weight: fused.RNN.apply(of_input, weight, *first),
        reference,
        torch.randn(positions, rows, width, dtype=dtype),
        torch.randn(width, width) / (2 * width**0.5),
    )


def test_no_result_depends_on_the_threads():
    x, weight = torch.randn(300, 40, requires_grad=True), torch.randn(40, requires_grad=True)
    gradients = []
    for threads in 1, 3:
        torch.set_num_threads(threads)
        torch.manual_seed(0)
        y = fused.Residual.apply(x, fused.RMSNorm.apply(x, weight, 1e-6, x.dtype), 1, 0.2)
        gradients.append(torch.autograd.grad(y, [x], y)[0])
    assert torch.equal(*gradients)


def test_callers_may_overlap_and_end():
    """On Windows, a thread that ended with workers of its own let no other thread start."""
    x = torch.randn(3000, 64)

    def swiglu(threads):
        y = torch.empty_like(x)
        native.training.swiglu(threads, x, x, y)
        return y

    for _ in range(2):
        with ThreadPoolExecutor(3) as callers:
            results = list(callers.map(swiglu, [2, 3] * 10))
        assert all(torch.equal(y, swiglu(1)) for y in results)


def test_tensors_that_do_not_fit_are_refused():
    x = torch.ones(4, 8)
    for arguments in (x, x[:3], x), (x, x, x.double()), (x, x, torch.ones(8, 4).T), (x[0], x, x):
        with pytest.raises(ValueError, match="tensor"):
            native.training.swiglu(1, *arguments)
    with pytest.raises(ValueError, match="no token"):
        fused.cross_entropy_(x, torch.tensor([0, 1, 2, 8]), 0)


@pytest.mark.process
@pytest.mark.parametrize("isa", ["portable", "avx2"])
def test_other_instruction_sets_on_threads_of_their_own(isa):
    program = (
        "import sys, pytest; from nextok.engines.pytorch import fused;"
        "fused.native.training.use_openmp(0);"
        f"sys.exit(pytest.main([{__file__!r}, '-q', '-m', 'not process', '-p', 'no:xdist']))"
    )
    environment = os.environ | {"NEXTOK_ISA": isa}
    run = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True
    )
    if "this processor lacks" in run.stdout:
        pytest.skip(f"needs {isa}")
    assert run.returncode == 0, run.stdout[-2000:]
