"""The file formats, against the libraries that write them."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from nextok.checkpoints.safetensors_file import read_safetensors
from nextok.checkpoints.tensors import BLOCK_BYTES, Tensor, Unsupported
from nextok.checkpoints.torch_file import read_torch
from nextok.errors import NextokError

save_legacy = partial(torch.save, _use_new_zipfile_serialization=False)
FORMATS = {
    "safetensors": (safetensors.torch.save_file, read_safetensors),
    "zip": (torch.save, read_torch),
    "legacy": (save_legacy, read_torch),
    "zip-protocol-4": (partial(torch.save, pickle_protocol=4), read_torch),
}
every_format = pytest.mark.parametrize(("save", "read"), FORMATS.values(), ids=FORMATS)
torch_formats = pytest.mark.parametrize("save", [torch.save, save_legacy], ids=["zip", "legacy"])


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("weights") / "weights"


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def assert_reads_as(tensor, expected):
    assert tensor.dtype == str(expected.dtype).removeprefix("torch.")
    values = tensor.values()
    assert values.dtype == np.float32 and values.flags.c_contiguous and values.flags.writeable
    np.testing.assert_array_equal(values, expected.float().numpy())
    blocks = [block.copy() for block in tensor.blocks()]
    bits = expected if expected.dtype == torch.float32 else expected.view(torch.uint16)
    np.testing.assert_array_equal(np.concatenate(blocks), bits.numpy(), strict=True)


@every_format
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_values_and_blocks_are_those_saved(path, save, read, dtype):
    matrix = random(1501, 1003).to(dtype)
    save({"flags": torch.ones(3, dtype=torch.bool), "matrix": matrix}, path)
    stored = read(path)
    assert isinstance(stored["flags"], Unsupported)
    assert_reads_as(stored["matrix"], matrix)
    assert_reads_as(stored["matrix"].transposed().rows(100, 900), matrix.T[100:1000])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_pattern_widens_as_in_torch(path, dtype):
    matrix = torch.from_numpy(np.arange(2**16, dtype=np.uint16)).view(dtype).reshape(256, 256)
    safetensors.torch.save_file({"matrix": matrix}, path)
    assert_reads_as(read_safetensors(path)["matrix"], matrix)


SLICES = st.builds(slice, st.integers(0, 9), st.integers(10, 40), st.integers(1, 4))


@torch_formats
@given(rows=SLICES, columns=SLICES, transposed=st.booleans())
def test_views_of_a_shared_storage(path, save, rows, columns, transposed):
    whole = random(37, 23)
    view = whole[rows, columns].T if transposed else whole[rows, columns]
    save({"whole": torch.nn.Parameter(whole), "view": view}, path)
    stored = read_torch(path)
    assert_reads_as(stored["view"], view)
    assert_reads_as(stored["whole"], whole)


@torch_formats
@pytest.mark.parametrize("kind", [torch.nn.Parameter, torch.clone])
def test_a_tensor_with_attributes_of_its_own(path, save, kind):
    tensor = kind(random(3, 2))
    tensor._is_hf_initialized = True
    save({"a": tensor}, path)
    assert b"_with_state" in path.read_bytes() or b"_from_type_v2" in path.read_bytes()
    assert_reads_as(read_torch(path)["a"], tensor.detach())


@torch_formats
def test_a_view_cannot_claim_more_than_the_file_holds(path, save):
    save({"huge": torch.ones(1).expand(10**6, 10**6)}, path)
    assert isinstance(read_torch(path)["huge"], Unsupported)


def test_equality_looks_at_every_block_and_across_types(path):
    matrix = random(3000, 400).half().float()
    changed = matrix.clone()
    changed[-1, -1] += 1
    torch.save({"a": matrix, "half": matrix.T.contiguous().half().T, "changed": changed}, path)
    stored = read_torch(path)
    assert stored["a"].equals(stored["half"])
    assert not stored["a"].equals(stored["changed"])


def test_reading_blocks_takes_the_memory_of_two(path):
    safetensors.torch.save_file({"matrix": torch.ones(8000, 1000)}, path)
    tracemalloc.start()
    total = sum(int(block.sum()) for block in read_safetensors(path)["matrix"].blocks())
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert total == 8_000_000
    assert peak < 2.5 * BLOCK_BYTES


def test_threads_read_one_file_at_once(path):
    matrices = {str(rows): random(rows, 900) for rows in range(700, 708)}
    safetensors.torch.save_file(matrices, path)
    stored = read_safetensors(path)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda name: assert_reads_as(stored[name], matrices[name]), matrices))


@every_format
def test_a_file_cut_anywhere_is_called_truncated(path, save, read):
    save({"a": random(3, 2), "b": random(5)}, path)
    content = path.read_bytes()
    for length in range(len(content)):
        path.write_bytes(content[:length])
        with pytest.raises(NextokError, match="is truncated"):
            read(path)


def test_a_file_cut_after_opening_is_called_truncated(path):
    safetensors.torch.save_file({"a": random(30, 20)}, path)
    tensor = read_safetensors(path)["a"]
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(NextokError, match="is truncated"):
        tensor.values()


@every_format
def test_any_changed_byte_gives_readable_tensors_or_a_clear_error(path, save, read):
    save({"a": random(3, 2), "b": random(5).half()}, path)
    content = path.read_bytes()
    readable = 0
    with path.open("r+b", buffering=0) as file:  # far quicker than writing the file anew
        for index, byte in enumerate(content):
            for changed in *({0, 0xFF, byte ^ 1} - {byte}), byte:
                file.seek(index)
                file.write(bytes([changed]))
                if changed != byte:
                    readable += is_readable(read, path)
    assert readable >= 2 * (6 * 4 + 5 * 2)  # at least the bytes of the values may be anything


def is_readable(read, path):
    try:
        tensors = read(path).values()
    except NextokError as error:
        assert str(path) in str(error)
        return False
    assert all(t.values().shape == t.shape for t in tensors if isinstance(t, Tensor))
    return True


@torch_formats
def test_a_pickle_runs_no_code(path, save, tmp_path):
    class Intruder:
        def __reduce__(self):
            return Path.touch, (tmp_path / "ran",)

    save({"a": Intruder()}, path)
    with pytest.raises(NextokError, match="never runs code"):
        read_torch(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "instructions",
    [
        pickle.NONE + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f",
        pickle.EMPTY_DICT + pickle.NONE + pickle.TUPLE1 * 200_000 + pickle.NONE + pickle.SETITEM,
    ],
    ids=["huge memo index", "deeply nested key"],
)
def test_a_pickle_cannot_exhaust_memory_or_the_stack(path, instructions):
    path.write_bytes(instructions + pickle.STOP + b"more")
    with pytest.raises(NextokError, match="is damaged"):
        read_torch(path)


@torch_formats
def test_a_training_state_is_not_taken_for_weights(path, save):
    save({"model": {"a": random(2)}, "step": 3}, path)
    with pytest.raises(NextokError, match="more than a dictionary of tensors"):
        read_torch(path)
