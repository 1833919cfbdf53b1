"""Benchmark cases for top-k block attention: prefill, its steps, and paged decode."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import topk
from .._tools.models import MINICPM4, NSA, TopkModel
from ..demo.inputs import Inputs
from ..demo.topk_attention import within_limits
from . import attention_baselines as baselines
from . import data
from .case import Case, Method, Workload
from .history import History, steps_in_turn

_CPU_MODEL = TopkModel("16 blocks", 16, 1, 128, NSA.config)
_MAX_TOPK = 512


def random_qkv(device: str, model: TopkModel, tokens: int) -> list[Tensor]:
    dtype = data.attention_dtype(device)
    return [
        data.random(tokens, heads, model.head_dim, device=device, dtype=dtype)
        for heads in (model.heads, model.kv_heads, model.kv_heads)
    ]


def _shape_text(q: Tensor, k: Tensor) -> str:
    return f"{data.shape_text(*q.shape)}, {k.shape[-2]} kv"


def _attend_flops(q: Tensor, config: topk.Config) -> int:
    """For a config that forces the query's own block, of which it sees a part."""
    position = torch.arange(len(q))
    earlier_blocks = (position // config.block).clamp(max=config.topk - 1)
    pairs = earlier_blocks * config.block + position % config.block + 1
    return 4 * int(pairs.sum()) * q[0].numel()


def against_dense(qkv: Sequence[Tensor], run: Callable[[], Tensor], flops: int = 0) -> Workload:
    q, k, v = qkv
    return Workload(
        shape=_shape_text(q, k),
        output="allocated",
        run=lambda: run()[None],
        baselines=baselines.in_place_of_sparse(q[None], k[None], v[None], causal=True),
        flops=flops,
    )


def _prefill(qkv: Sequence[Tensor], config: topk.Config) -> Workload:
    q, k, v = qkv
    return against_dense(qkv, lambda: topk.attention(q, k, v, config), _attend_flops(q, config))


def attention(device: str, model: TopkModel, tokens: int) -> Workload:
    return _prefill(random_qkv(device, model, tokens), model.config)


def select(device: str, model: TopkModel, tokens: int) -> Workload:
    q, k, _ = random_qkv(device, model, tokens)
    config = model.config
    visible = ((torch.arange(1, tokens + 1) - config.kernel) // config.stride + 1).clamp(min=0)
    return Workload(
        shape=_shape_text(q, k),
        output="allocated",
        run=lambda: topk.select(q, k, config),
        baselines={},
        flops=2 * int(visible.sum()) * q[0].numel(),
    )


def attend(device: str, model: TopkModel, tokens: int) -> Workload:
    q, k, v = random_qkv(device, model, tokens)
    blocks = topk.select(q, k, model.config)
    return Workload(
        shape=_shape_text(q, k),
        output="allocated",
        run=lambda: topk.attend(q, k, v, blocks, model.config),
        baselines={},
        flops=_attend_flops(q, model.config),
    )


def compress_keys(device: str, model: TopkModel, tokens: int) -> Workload:
    config = model.config
    k = data.random(tokens, model.kv_heads, model.head_dim, device=device)
    return Workload(
        shape=data.shape_text(*k.shape),
        output="allocated",
        run=lambda: topk.compress_keys(k, config)[0],
        baselines={"unfold and mean": lambda: k.unfold(0, config.kernel, config.stride).mean(-1)},
        bytes_moved=k.nbytes + k.nbytes // config.stride,
    )


class _History(History):
    def __init__(self, device: str, model: TopkModel, sequences: int, tokens: int) -> None:
        super().__init__(device, sequences, tokens, (model.heads, model.kv_heads, model.head_dim))
        self.config = model.config
        compressed = torch.randn_like(self.k_pages[:, :: self.config.stride].contiguous())
        self.cache = topk.PagedCache(self.k_pages, self.v_pages, compressed)
        self.update()

    def update(self) -> None:
        topk.update_compressed_(self.cache, self.table, self.starts, self.lengths, self.config)

    def decode(self) -> Tensor:
        """A whole step. Its token completes a window, as one in `stride` does."""
        topk.update_compressed_(self.cache, self.table, self.before_step, self.lengths, self.config)
        out: Tensor = topk.decode(self.q, self.cache, self.table, self.lengths, self.config)
        return out


def decode(device: str, model: TopkModel, sequences: int, tokens: int, caches: int) -> Workload:
    histories = [_History(device, model, sequences, tokens) for _ in range(caches)]
    config, (k, _, compressed) = model.config, histories[0].cache
    chosen_bytes = 2 * k.nbytes * min(config.topk * config.block, tokens) // tokens
    return steps_in_turn(device, _History.decode, histories, compressed.nbytes + chosen_bytes)


def update_compressed(device: str, model: TopkModel, tokens: int) -> Workload:
    history = _History(device, model, 1, tokens)
    k, _, compressed = history.cache
    return Workload(
        shape=data.shape_text(*k.shape),
        output="in place",
        run=history.update,
        baselines={},
        bytes_moved=k.nbytes + compressed.nbytes,
    )


def cases(device: str) -> Iterator[Case]:
    def label(model: TopkModel, tokens: int) -> str:
        return f"{model.name} {tokens // 1024}k"

    if device == "cuda":
        model, longest = replace(MINICPM4, config=topk.Config.minicpm4()), 131072
        prefills = [(model, 1024 * length) for length in (4, 8, 12, 16, 24, 32, 128)]
        prefills += [(replace(MINICPM4, name="InfLLM-v2"), longest), (NSA, longest)]
        step_lengths, caches_by_batch = [32768, longest], {1: 16, 16: 2}
        decode_lengths = [16384, *step_lengths]
    else:
        model, longest = _CPU_MODEL, 16384
        prefills, step_lengths, caches_by_batch = [(model, longest)], [longest], {1: 8}
        decode_lengths = step_lengths

    for prefill in prefills:
        build = partial(attention, device, *prefill)
        yield Case("topk.attention", label(*prefill), build, Method.ALTERNATING)
    for name, step in (("select", select), ("attend", attend)):
        for tokens in step_lengths:
            yield Case(f"topk.{name}", label(model, tokens), partial(step, device, model, tokens))
    for name, step in (("compress_keys", compress_keys), ("update_compressed_", update_compressed)):
        yield Case(f"topk.{name}", label(model, longest), partial(step, device, model, longest))
    for tokens in decode_lengths:
        for sequences, caches in caches_by_batch.items():
            build = partial(decode, device, model, sequences, tokens, caches * longest // tokens)
            variant = f"{label(model, tokens)}, batch {sequences}"
            yield Case("topk.decode", variant, build, Method.ROTATED)


def captured(device: str, inputs: Inputs, *, randomized: bool) -> Workload:
    """A quarter of the blocks. Random tensors show what it costs when neighbours choose apart."""
    dtype = data.attention_dtype(device)
    qkv = [torch.tensor(x).to(device, dtype) for x in (inputs.q, inputs.k, inputs.v)]
    blocks = -(-len(inputs.q) // topk.Config.block)
    chosen = min(max(blocks // 4, 1), _MAX_TOPK)
    config = topk.Config(topk=chosen, init_blocks=int(chosen > 2), local_blocks=1 + (chosen > 3))
    return _prefill([torch.randn_like(x) for x in qkv] if randomized else qkv, config)


def captured_cases(device: str, inputs: Inputs) -> Iterator[Case]:
    for variant, randomized in (("captured", False), ("captured shapes, random", True)):
        build = partial(captured, device, within_limits(inputs), randomized=randomized)
        yield Case("topk.attention", variant, build, Method.ALTERNATING)
