"""A Transformer and a recurrent model on the GPU, with the same methods for the engine."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

from nextok import spec
from nextok.engines.cuda.kernels import FIELDS, PAGES
from nextok.engines.cuda.kernels.attention import attend, embed
from nextok.engines.cuda.kernels.matmul import matmul, normalise
from nextok.engines.cuda.kv_cache import KVCache, PageTable, Source, numbers_of
from nextok.engines.cuda.prefill import UNOBSERVED, Prefill, Trace
from nextok.engines.cuda.weights import Attention, Embedding, Linear, Loader, Stack
from nextok.engines.protocol import LONGEST_CONTEXT, UNBOUNDED, Observation, Tokens


@dataclass(frozen=True)
class DecodeStep:
    """Launches the kernels of one token for each sequence. A graph can capture them."""

    metadata: Tensor
    sampled: Tensor  # by the last step
    rows: int
    splits: int  # of each sequence, in attention
    multiprocessors: int

    def matmul(self, linear: Linear, x: Tensor, out: Tensor | torch.dtype) -> Tensor:
        if isinstance(out, torch.dtype):
            out = x.new_empty(self.rows, len(linear.weight) // (1 + linear.gated), dtype=out)
        return matmul(linear, x, out, self.multiprocessors)

    def add(self, linear: Linear, x: Tensor, sums: Tensor) -> None:
        matmul(linear, x, sums, self.multiprocessors, accumulate=True)

    def attend(
        self, attention: Attention, projected: Tensor, slots: Tensor, rotations: Tensor | None
    ) -> Tensor:
        return attend(
            attention, projected, slots, self.metadata, rotations, self.splits, self.multiprocessors
        )


class Transformer:
    def __init__(self, model: spec.Transformer, loader: Loader) -> None:
        tokens = loader.matrix("tokens")
        stacks = [Stack(model, name, tokens, loader) for name in model.stacks]
        self._first, self._last = stacks[0], stacks[-1]  # with one stack, the same
        self.head = self._load_head(model.head, tokens, loader) if model.head else []
        self.causal, self.final_norm = model.decoder is not None, self._last.final_norm
        # Beyond its original length, LongRoPE needs a second KV cache, as on the CPU.
        longest = model.long_rope.length if model.long_rope else LONGEST_CONTEXT
        self.context_length = min(model.context_length, longest)
        attention, layers = next(iter(self._last.attentions)), self._last.layers * self.causal
        slot = 2, attention.kv_heads, attention.head_width
        self.cache = KVCache(layers, slot, loader.dtype, loader.device)
        self.cache_bytes_per_token, self.heads = self.cache.slot_bytes, attention.heads

    def _load_head(self, head: spec.Head, tokens: Tensor, loader: Loader) -> list[Linear]:
        layers, norm = [], self._last.final_norm
        if transform := head.transform:
            layers.append(Linear(*loader.affine("head", "transform"), norm, transform.activation))
            norm = loader.norm("head.norm", transform.norm)
        weight = tokens if head.tied else loader.matrix("head.weight")
        return [*layers, Linear(weight, loader.vector("head.bias"), norm, scale=head.scale)]

    def start(self, source: Tokens) -> PageTable:
        if bool(source) == (self._first is self._last):
            raise ValueError("a source goes with an encoder-decoder model")
        return PageTable(source=Source(source) if source else None)

    def extend(self, page_tables: Sequence[PageTable], counts: Sequence[int]) -> list[PageTable]:
        """With room for so many more tokens each, and with their sources encoded."""
        if self._first is not self._last:
            self._cache_sources([page_table.source for page_table in page_tables], UNOBSERVED)
        return [*map(self.cache.extend, page_tables, counts)]

    def prefill(
        self, page_tables: Sequence[PageTable], tokens: Sequence[Tokens], trace: Trace = UNOBSERVED
    ) -> Tensor:
        cached = page_tables if self.causal else None
        return Prefill(self._last, tokens, cached, self.cache.values, trace).run()

    def decode(self, step: DecodeStep) -> Tensor:
        """The outputs of the last sublayer, from five kernels a layer."""
        stack = self._last
        x, rotations = embed(stack.embedding, step.metadata, step.sampled, step.rows)
        if stack.embedding_norm:
            x = normalise(stack.embedding_norm, x, x.dtype)
        read, has_parallel = x, any(each.parallel for each in stack.sublayers)
        for sublayer in stack.sublayers:
            if not sublayer.parallel:
                read = x.clone() if has_parallel else x
            if attention := sublayer.attention:
                projected = step.matmul(sublayer.in_proj, read, torch.float32)
                slots = self.cache.values[attention.layer]
                projected = attention.apply_whole_norms(projected)
                inner = step.attend(attention, projected, slots, rotations)
            else:
                inner = step.matmul(sublayer.in_proj, read, sublayer.out_proj.weight.dtype)
            if sublayer.output_norm or sublayer.residual_scale != 1:
                update = step.matmul(sublayer.out_proj, inner, x.dtype)
                if sublayer.output_norm:
                    update = normalise(sublayer.output_norm, update, x.dtype)
                x.add_(update, alpha=sublayer.residual_scale)
            else:
                step.add(sublayer.out_proj, inner, x)
            if sublayer.post_norm:
                x = normalise(sublayer.post_norm, x, x.dtype)
        return x

    def observe(
        self, page_table: PageTable, tokens: Tokens, rows: Sequence[int], source_rows: Sequence[int]
    ) -> tuple[PageTable, list[Observation]]:
        of_source, of_tokens = (
            Trace(each, self.cache.values.device) for each in (source_rows, rows)
        )
        self._cache_sources([page_table.source], of_source)
        page_table = self.cache.extend(page_table, len(tokens))
        self.prefill([page_table], [tokens], of_tokens)
        return page_table, of_source.observations + of_tokens.observations

    def encode(self, tokens: Sequence[Tokens], trace: Trace = UNOBSERVED) -> Tensor:
        x = Prefill(self._first, tokens, None, self.cache.values, trace).run()
        return self._first.final_norm(x) if self._first.final_norm else x

    def _cache_sources(self, sources: Iterable[Source | None], trace: Trace) -> None:
        """Encode those that are new, and cache each decoder layer's keys and values for them."""
        new = [source for source in dict.fromkeys(sources) if source and not source.page_table]
        if not new:
            return
        encoded = self.encode([source.tokens for source in new], trace)
        page_tables = [self.cache.extend(PageTable(), len(source.tokens)) for source in new]
        slots = np.concatenate([page_table.slots() for page_table in page_tables])
        written, cache = torch.as_tensor(slots, device=encoded.device), self.cache.values
        for sublayer in self._last.sublayers:
            if (attention := sublayer.attention) and attention.cross_kv:
                both = attention.cross_kv(encoded).unflatten(1, cache.shape[2:])
                if attention.key_norm:
                    both[:, 0] = attention.key_norm(both[:, 0])
                cache[attention.layer].index_copy_(0, written, both.to(cache.dtype))
        for source, page_table in zip(new, page_tables, strict=True):
            source.page_table = page_table


class Recurrent:
    """Its cells are always float32, since their errors add up.

    A page holds one state. A page table has two: the state before its last pass, and the one after.
    """

    cache_bytes_per_token = heads = 0
    context_length = UNBOUNDED
    causal, final_norm = True, None

    def __init__(self, model: spec.Recurrent, loader: Loader) -> None:
        self._lstm, self._tokens = model.cell == "lstm", loader.matrix("tokens")
        weight = self._tokens if model.tied else loader.matrix("head.weight")
        self.head = [Linear(weight, loader.vector("head.bias"))]
        exact = replace(loader, dtype=torch.float32)
        self._cells = [self._load_cell(model.width, layer, exact) for layer in range(model.layers)]
        slot = 2 if self._lstm else 1, model.width
        self.cache = KVCache(model.layers, slot, torch.float32, loader.device, page_slots=1)
        self._blank = self.cache.claim()
        self.cache.values[:, self._blank.number] = 0

    def _load_cell(self, width: int, layer: int, loader: Loader) -> nn.RNNBase:
        kind = nn.LSTM if self._lstm else nn.RNN
        cell = kind(width, width, device="meta", dtype=torch.float32).to_empty(device=loader.device)
        of_input, of_state, bias, spare_bias = cell.requires_grad_(False).eval().parameters()
        of_input.copy_(loader.matrix(f"cells.{layer}.input.weight"))
        of_state.copy_(loader.matrix(f"cells.{layer}.state.weight"))
        bias.copy_(loader.floats(loader.tensors[f"cells.{layer}.input.bias"].values()))
        spare_bias.zero_()
        return cell

    def start(self, source: Tokens) -> PageTable:
        return PageTable((self._blank,))

    def extend(self, page_tables: Sequence[PageTable], counts: Sequence[int]) -> list[PageTable]:
        pairs = [(page_table.pages[-1], self.cache.claim()) for page_table in page_tables]
        return [PageTable(pair, numbers_of(*pair)) for pair in pairs]

    def prefill(self, page_tables: Sequence[PageTable], tokens: Sequence[Tokens]) -> Tensor:
        device, counts = self._tokens.device, [len(each) for each in tokens]
        pages = [[page.number for page in page_table.pages] for page_table in page_tables]
        before, after = torch.tensor(pages, device=device).T
        x = self._tokens[torch.tensor(list(chain.from_iterable(tokens)), device=device)].float()
        packed = pack_padded_sequence(
            pad_sequence(list(x.split(counts))), counts, enforce_sorted=False
        )
        for cell, states in zip(self._cells, self.cache.values, strict=True):
            vectors = states[before].transpose(0, 1).contiguous()
            packed, vectors = cell(packed, vectors.split(1) if self._lstm else vectors)
            states[after] = (torch.cat(vectors) if self._lstm else vectors).transpose(0, 1)
        padded, _ = pad_packed_sequence(packed, batch_first=True)
        return torch.cat([rows[:count] for rows, count in zip(padded, counts, strict=True)])

    def decode(self, step: DecodeStep) -> Tensor:
        x, _ = embed(Embedding(self._tokens), step.metadata, step.sampled, step.rows)
        lists = step.metadata[PAGES.value :: FIELDS.value][: step.rows]
        before, after = (step.metadata.index_select(0, at).long() for at in (lists, lists + 1))
        for cell, states in zip(self._cells, self.cache.values, strict=True):
            of_input, of_state, bias, _ = cell.parameters()
            vectors = states.index_select(0, before)
            sums = step.matmul(Linear(of_input, bias), x, torch.float32)
            step.add(Linear(of_state), vectors[:, 0].contiguous(), sums)
            if self._lstm:
                enter, keep, _, show = sums.sigmoid().chunk(4, 1)
                memory = keep * vectors[:, 1] + enter * sums.chunk(4, 1)[2].tanh()
                x = show * memory.tanh()
                states.index_copy_(0, after, torch.stack([x, memory], 1))
            else:
                x = sums.tanh()
                states.index_copy_(0, after, x[:, None])
        return x

    def observe(
        self, page_table: PageTable, tokens: Tokens, rows: Sequence[int], source_rows: Sequence[int]
    ) -> tuple[PageTable, list[Observation]]:
        states = []
        for token in tokens:
            (page_table,) = self.extend([page_table], [1])
            self.prefill([page_table], [[token]])
            states.append(self.cache.values[:, page_table.pages[-1].number].clone())
        embedded = self._tokens[list(tokens)].float().cpu().numpy()
        seen = [Observation("embedding", {"token": embedded})]
        for layer, (hidden, *cell) in enumerate(torch.stack(states, 2).cpu().numpy()):
            parts = {"cell": cell[0], "hidden": hidden} if cell else {"hidden": hidden}
            seen.append(Observation(f"cells.{layer}", parts))
        return page_table, seen


Network = Transformer | Recurrent
