"""A checkpoint's tensors as the native module's packed matrices, at a chosen precision."""

import sys
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import groupby
from typing import Literal

import numpy as np

from nextok.checkpoints.tensors import Computed, Memory, Tensor
from nextok.engines import _native as native
from nextok.engines.protocol import Floats
from nextok.errors import NextokError

Precision = Literal["full", "int8", "int4"]

LOADING_THREADS = 8  # more would only wait for the disk
_JOBS_BETWEEN_SIGNALS = 64


def instruction_set() -> str:
    try:
        return native.instruction_set()
    except ValueError as error:
        raise NextokError(str(error)) from None


class Weights:
    """An engine asks for its matrices, which stay empty until `loading` has ended.

    `balances` has, by a matrix's name, a factor for each input. The input is multiplied by it and
    its weights divided, so that where inputs are large, weights are quantised in finer steps.
    """

    def __init__(
        self,
        tensors: Mapping[str, Tensor],
        precision: Precision,
        threads: int,
        balances: Mapping[str, Floats] = {},
    ) -> None:
        instruction_set()  # a bad choice is an error here, not in the middle of a step
        self.tensors, self.precision, self.threads = tensors, precision, threads
        self.balances = balances
        # Beside quantised weights, a float16 KV cache costs far less accuracy than they do.
        exact = precision == "full" and not any(each.is_quantised for each in tensors.values())
        self.kv_format = native.Format.float32 if exact else native.Format.float16
        self.matrices: dict[str, native.Matrix] = {}
        self.linears: list[str] = []  # the matrices that int4 applies to
        self._loader = native.Loader()

    @property
    def bytes(self) -> int:
        return sum(matrix.packed.size for matrix in self.matrices.values())

    def linear(self, *names: str, gated: bool = False, exact: bool = False) -> native.Matrix:
        """One matrix for layers that take the same input: their `.weight`, and any `.bias`."""
        if not exact and names[0] not in self.matrices:
            self.linears.append(names[0])
        parts = [(f"{name}.weight", f"{name}.bias") for name in names]
        precision = "full" if exact else self.precision
        return self._add(names[0], parts, gated, precision, self.balances.get(names[0]))

    def projection(self, *names: str, exact: bool = False) -> list[native.Matrix]:
        """`linear`, in as few matrices as the layers' quantised formats allow."""

        def packing(name: str) -> str | None:
            tensor = self.tensors[f"{name}.weight"]
            return tensor.dtype if tensor.is_quantised else None

        return [self.linear(*alike, exact=exact) for _, alike in groupby(names, packing)]

    def embedding(self, name: str, exact: bool = False) -> native.Matrix:
        precision: Precision = "full" if exact or self.precision == "full" else "int8"
        return self._add(name, [(name, "")], False, precision, None)

    def head(self, weight: str, norm: str | None) -> native.Matrix:
        """A head has 8 bits at least, as its errors go straight into the logits.

        Its inputs can differ widely in size, and the weight of the `norm` before it says how.
        """
        precision: Precision = "full" if self.precision == "full" else "int8"
        balance = None
        if norm and precision != "full":
            with np.errstate(all="ignore"):
                gains = np.abs(self.tensors[norm].values())
                balance = np.nan_to_num(np.sqrt(gains.mean() / gains), nan=1).clip(1 / 8, 8)
        return self._add(weight, [(weight, "head.bias")], False, precision, balance)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """Read the weights on the other threads during the block, and on this one too after it."""
        loader, helpers = self._loader, min(self.threads, LOADING_THREADS) - 1
        with ThreadPoolExecutor(max(helpers, 1)) as pool:
            try:
                shares = [pool.submit(loader.work, sys.maxsize) for _ in range(helpers)]
                yield
                try:
                    while loader.work(_JOBS_BETWEEN_SIGNALS):
                        pass
                    for share in shares:
                        share.result()
                except RuntimeError:
                    raise NextokError(
                        "The checkpoint's files changed while they were read; load it again."
                    ) from None
            finally:
                loader.cancel()

    def _stored(self, tensor: Tensor, bias: str) -> native.Stored:
        assert not isinstance(tensor.source, Computed)
        source = tensor.source.data if isinstance(tensor.source, Memory) else tensor.source
        values = self.tensors[bias].values() if bias in self.tensors else np.empty(0, np.float32)
        layout = native.Format[tensor.dtype], tensor.shape, tensor.strides
        return native.Stored(source, tensor.offset, *layout, values, tensor.order)

    def _add(
        self,
        name: str,
        parts: list[tuple[str, str]],
        gated: bool,
        precision: Precision,
        balance: Floats | None,
    ) -> native.Matrix:
        """Each part names a weight, and a bias that may be absent."""
        if name in self.matrices:
            return self.matrices[name]
        tensors, loader = [self.tensors[weight] for weight, _ in parts], self._loader
        packed = all(
            each.dtype == tensors[0].dtype in native.Format.__members__ for each in tensors
        )
        if not packed and any(each.is_quantised for each in tensors):
            # No kernel has this format. A loader of its own frees each widened copy at once.
            tensors, loader = [Tensor.of(each.values()) for each in tensors], native.Loader()
        elif any(isinstance(each.source, Computed) for each in tensors):  # and so each merged one
            tensors, loader = [each.realised() for each in tensors], native.Loader()
        stored = [*map(self._stored, tensors, (bias for _, bias in parts))]
        quantised = None if precision == "full" else native.Format[precision]
        factors = [] if balance is None else balance.tolist()
        self.matrices[name] = loader.add(stored, gated, quantised, factors)
        if loader is not self._loader:
            loader.work(sys.maxsize)
        return self.matrices[name]
