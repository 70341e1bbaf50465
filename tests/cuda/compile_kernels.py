"""Compiles the decoding step of real models for a device, which need not be there.

Triton does all that it would but load and launch the kernels. For each, this prints a line of JSON
with what it needs of the device. Usage: compile_kernels.py CAPABILITY PRECISION SHAPE...
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import triton
from triton.backends.compiler import GPUTarget

sys.path.insert(0, str(Path(__file__).parent.parent))

import specs
from simulated_gpu import simulated

from nextok import spec
from nextok.engines.cuda.engine import CudaEngine
from nextok.engines.pytorch.gpu import Device
from nextok.engines.sampler import Edit, Filters, SamplingParams

SHARED_BYTES = {
    75: 64 << 10,
    80: 163 << 10,
    86: 99 << 10,
    89: 99 << 10,
    90: 227 << 10,
    120: 99 << 10,
}


def resized(model, vocab_size, width, heads, kv_heads, head_width, ff, **attention):
    """One layer of a tiny model's kind, at a real model's sizes."""
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_width": head_width}
    model = specs.vary(model, spec.MultiHead, **sizes, **attention)
    model = specs.vary(model, spec.FeedForward, width=ff)
    stacks = {
        name: replace(stack, sublayers=tuple(each for each in stack.sublayers if each.layer == 0))
        for name, stack in model.stacks.items()
    }
    return replace(model, vocab_size=vocab_size, width=width, context_length=1024, **stacks)


_gpt2 = specs.vary(specs.classic(), spec.FeedForward, activation="gelu_tanh")
_gpt2 = specs.vary(_gpt2, spec.Sublayer, pre_norm=specs.LAYER_NORM, post_norm=None)
_gpt2 = specs.vary(_gpt2, spec.Stack, final_norm=specs.LAYER_NORM)
SHAPES = {
    "smollm2": resized(specs.qwen3(), 49152, 576, 9, 3, 64, 1536, qk_norm=None),
    "llama-3.2": resized(specs.qwen3(), 128256, 2048, 32, 8, 64, 8192, qk_norm=None),
    "qwen3": resized(specs.qwen3(), 151936, 1024, 16, 8, 128, 3072),
    "gpt2": resized(_gpt2, 50257, 768, 12, 12, 64, 3072),
    "flan-t5": resized(specs.t5("gelu", gated=True), 32128, 512, 6, 6, 64, 1024),
    "awkward": resized(specs.classic(source=True), 37, 12, 3, 3, 5, 21, qk_norm=specs.LAYER_NORM),
    "lstm": specs.recurrent(width=200, vocab_size=10000),
}


class Zeros:
    dtype, is_quantised = "bfloat16", False

    def __init__(self, shape):
        self.shape = shape

    def values(self):
        return np.zeros(self.shape, np.float32)

    def blocks(self):
        yield np.zeros(self.shape, np.uint16)


def load_binary(name, binary, shared_bytes, device):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    print(
        json.dumps({"name": name, "registers": registers, "stack": stack, "shared": shared_bytes})
    )
    return object(), None, registers, stack, 65536 // registers


def compile_steps(model, precision):
    weights = {name: Zeros(shape) for name, shape in spec.tensor_shapes(model)}
    engine = CudaEngine(model, weights, Device(precision))
    network, source = engine._network, [1] * (len(getattr(model, "stacks", ())) == 2)
    sampling = SamplingParams([Edit(np.array([1]))], best=0, filters=Filters(top_k=5, top_p=0.9))
    for rows, length, params in (
        (1, 1, SamplingParams(())),
        (1, 600, sampling),
        (4, 1, SamplingParams((), best=8)),
        (32, 1, SamplingParams(())),
    ):
        page_tables = network.extend([network.start(source)] * rows, [length] * rows)
        engine._runner.launch(page_tables, [1] * rows, [params] * rows)


if __name__ == "__main__":
    capability, precision, *shapes = int(sys.argv[1]), *sys.argv[2:]
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
        launcher_cls=lambda source, metadata: lambda *arguments: None,
        utils=SimpleNamespace(
            load_binary=load_binary,
            get_device_properties=lambda device: {"max_shared_mem": SHARED_BYTES[capability]},
        ),
    )
    triton.runtime.driver.set_active(driver)
    with simulated(multiprocessors=132, capability=divmod(capability, 10)):
        for shape in shapes:
            compile_steps(SHAPES[shape], precision)
