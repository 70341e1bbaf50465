"""The Triton kernels of a decode step, a module each, and the metadata that they all read.

The metadata is all that the host tells them about a step, as one array of 32-bit words. It begins
with a header for each row. Lists follow, which the headers find by their offsets.
"""

import struct
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from nextok.engines.cuda.kv_cache import PageTable
from nextok.engines.sampler import Edit, SamplingParams

_HEADER = struct.Struct("<10i5f")
(
    TOKEN,  # or -1 - row, for the token that the last step sampled in that row
    POSITION,
    PAGES,
    SOURCE_LENGTH,
    SOURCE_PAGES,
    EDITS,
    EDIT_COUNT,
    EDITS_LOGPROBS,
    BEST,
    TOP_K,
    FILTER_SCALE,  # from here on, floats
    TOP_P,
    MIN_P,
    SAMPLE_SCALE,
    UNIFORM,
    FIELDS,
) = map(tl.constexpr, range(16))

# An edit is its count of ids, its penalty, and whether each id has its own amount to add or all
# share one. Then come the ids, and the amounts.
_EDIT = struct.Struct("<ifi")
_NO_PARAMS = SamplingParams(())
_NO_SOURCE = PageTable()


@triton.constexpr_function
def _overlaps() -> bool:
    """From Hopper on, a kernel may start before the last one has ended."""
    return bool(tl.target_info.cuda_capability_geq(9, 0))


def options() -> dict[str, bool]:
    """For every launch. From 3.9 on, Triton warns unless told whether to fuse multiply and add."""
    return {"enable_fp_fusion": True, "launch_pdl": _overlaps()}


@triton.jit
def let_next_start() -> None:
    if _overlaps():
        tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def wait_for_last() -> None:
    """Until it calls this, a kernel may write nothing, and read nothing that this step writes."""
    if _overlaps():
        tl.extra.cuda.gdc_wait()


def pack(
    page_tables: Sequence[PageTable],
    tokens: Sequence[int],
    batch_params: Sequence[SamplingParams | None],
    rows: int,
    vocab_size: int,
) -> Tensor:
    """Each page table ends with its token. The last row is repeated to make up `rows`."""
    headers, lists = [], bytearray(rows * _HEADER.size)
    for page_table, token, params in zip(page_tables, tokens, batch_params, strict=True):
        source = (page_table.source and page_table.source.page_table) or _NO_SOURCE
        params = params or _NO_PARAMS
        filter_scale, top_k, top_p, min_p, sample_scale = params.filters
        pages = len(lists) // 4
        source_pages = pages + len(page_table.numbers) // 4
        lists += b"".join([page_table.numbers, source.numbers, *map(_packed, params.edits)])
        header = _HEADER.pack(
            token,
            page_table.length - 1,
            pages,
            source.length,
            source_pages,
            source_pages + len(source.numbers) // 4,
            len(params.edits),
            params.edits_logprobs,
            params.best,
            min(top_k or vocab_size, vocab_size),
            filter_scale,
            top_p,
            min_p,
            sample_scale,
            params.uniform,
        )
        headers.append(header)
    lists[: rows * _HEADER.size] = b"".join(headers) + headers[-1] * (rows - len(headers))
    return torch.frombuffer(lists, dtype=torch.int32)


@lru_cache(256)  # most edits are the same objects at every step
def _packed(edit: Edit) -> bytes:
    ids, added, penalty = edit.ids, edit.added, edit.penalty
    each = isinstance(added, np.ndarray)
    amounts = np.asarray(added, np.float32).tobytes()
    return _EDIT.pack(len(ids), penalty, each) + ids.astype(np.int32).tobytes() + amounts
