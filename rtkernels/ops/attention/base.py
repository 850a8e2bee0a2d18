"""What tree_mla_attention and tree_attention share: their checks, their choice of kernel, and their launches."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.convert import shape_of
from rtkernels.dispatch.operation import (
    BITS,
    COUNT,
    FLOAT32,
    INDEX,
    Array,
    ArraySpec,
    Call,
    Operand,
    Operation,
    Shape,
    Step,
    TensorMap,
    Variant,
    optional,
    refuse_where,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, INDICES, Struct
from rtkernels.dispatch.workspace import Workspace
from rtkernels.ops.attention.plan_attention import MAX_PARTS, Grid, Heads, Purpose, cuts_of
from rtkernels.ops.kv import paging
from rtkernels.ops.kv.layouts import HALF_TYPES, like_cache
from rtkernels.ops.results import Tree, require_tree
from rtkernels.runtime.device import Device

BACKENDS = ("auto", "portable", "hopper")

ROWS = ArraySpec(tuple(HALF_TYPES), alignment=16)
CACHE = ArraySpec(tuple(HALF_TYPES), batched=False, alignment=16)
TOKENS = {
    "block_table": INDEX,
    "prefix_lens": COUNT,
    "tree.mask": BITS,
    "tree.sizes": COUNT,
    "plan": optional(ArraySpec(("int32", "int64"), batched=False)),
}
"""The inputs that follow q and the caches."""

INPUT_FIELDS = {
    "q": ARRAY,
    "cache": ARRAY,
    "block_table": INDICES,
    "mask": ARRAY,
    "pages": "int32",
    "page_shift": "int32",
    "scale_log2": "float32",
}
_OUTPUTS = Struct(
    "attention/outputs.cuh",
    "Outputs<Grouped, rtkernels::bf16>",
    o=ARRAY,
    lse=ARRAY,
    cuts=ARRAY,
    fractions=ARRAY,
    partial_rows=ARRAY,
)


class Options(NamedTuple):
    scale: float
    backend: str
    return_lse: bool


class Kernels(NamedTuple):
    """Those for one type and width."""

    portable: Variant
    hopper: Variant
    merge: Variant
    merge_blocks_a_cut: int


class Attention(Operation):
    """Its inputs are "q", one or two caches, and TOKENS."""

    outputs = {"o": ROWS, "lse": FLOAT32}
    options = Options
    cache_names: tuple[str, ...]
    inputs_struct: Struct
    kernels: Mapping[tuple[str, int], Kernels]
    """By the output's type and width."""
    cache_rank: int
    least_tma_page: int
    """The Hopper kernel gathers smaller pages, and takes no tensor map for them."""

    def __init__(self) -> None:
        self.variants = [variant for kernels in self.kernels.values() for variant in kernels[:3]]
        super().__init__()

    def outputs_for(self, options: Options) -> Mapping[str, ArraySpec]:
        return self.outputs if options.return_lse else {"o": ROWS}

    def caches(self, call: Call) -> list[Operand]:
        return [getattr(call, name) for name in self.cache_names]

    def check_widths(self, call: Call) -> int:
        """Check the shapes of q and the caches, and return the output's width."""
        raise NotImplementedError

    def page_map(self, cache: Operand) -> TensorMap:
        """How the Hopper kernel sees a cache."""
        raise NotImplementedError

    def exactly(self, *arrays: Any) -> tuple[Array, Array]:
        """The output and the log-sum-exp in float64, from the inputs but the plan, and the scale."""
        raise NotImplementedError

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        width, q, caches = self.check_widths(call), call.q, self.caches(call)
        nodes = q.shape[-3]
        paging.check_page_size(f"{caches[0].name}'s page size", caches[0].shape[1])
        for operand in (q, *caches[1:]):
            operand.expect_dtype_of(caches[0])
        paging.check_table_shape(call, call.block_table)
        call.mask.expect((*call.batch_shape, nodes, -(-nodes // 32)), f"as q has {nodes} nodes")
        call.expect_per_request(call.prefix_lens, call.sizes)
        return [(*q.shape[:-1], width), q.shape[:-1]][: 1 + options.return_lse]

    def output_dtype(self, call: Call, name: str, options: Any) -> str | None:
        return call.q.layout.dtype.name if name == "o" else None

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        (scale, backend, _), q, caches = options, call.q, self.caches(call)
        nodes, width, (pages, page_size) = q.shape[-3], call.outputs["o"].shape[-1], caches[0].shape[:2]
        kernels, heads = self.kernels[q.layout.dtype.name, width], _heads(q.shape, caches[0].shape)
        grid = Grid.choose(call.batch, nodes, heads, device)
        batch = grid.batch(call, nodes, heads, call.block_table.shape[-1] * page_size)
        inputs = self.inputs_struct(
            q=q,
            cache=caches[0],
            block_table=call.block_table,
            mask=call.mask,
            pages=pages,
            page_shift=page_size.bit_length() - 1,
            scale_log2=scale * math.log2(math.e),
            **({"values": caches[1]} if caches[1:] else {}),
        )
        partials = (2 * device.sm_count, min(nodes * heads.group, heads.tile_rows))  # a smaller call never needs more
        outputs = _OUTPUTS(
            o=call.outputs["o"],
            lse=call.outputs.get("lse"),
            cuts=call.scratch((MAX_PARTS + 1, 2), "int32"),
            fractions=call.scratch((*partials, width), "float16"),
            partial_rows=call.scratch((*partials, 4), "float32"),
        )
        args = (batch, inputs, outputs, call.plan)
        if _use_hopper(kernels.hopper, caches, backend, device):
            by_tma = page_size >= self.least_tma_page
            maps = [self.page_map(cache) if by_tma else None for cache in caches]
            steps = [Step(kernels.hopper, (grid.band, grid.parts), (*args, *maps))]
        else:
            steps = [Step(kernels.portable, (grid.band, grid.parts), args)]
        if grid.parts > 1:
            steps.append(Step(kernels.merge, (grid.band, grid.parts - 1, kernels.merge_blocks_a_cut), (batch, outputs)))
        return steps

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        q, cache, *_, block_table, prefix_lens, _, sizes, _ = arrays
        nodes = q.shape[-3]
        refuse_where("tree.sizes", sizes, (sizes < 1) | (sizes > nodes), f"it should be from 1 to N = {nodes}")
        tokens = np.where(prefix_lens < 0, 0, prefix_lens.astype(np.int64) + sizes)
        paging.check_pages(block_table, tokens, cache.shape[0], cache.shape[1])

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        o, lse = self.exactly(*arrays[:-1], options.scale)
        return [o.astype(arrays[0].dtype), lse.astype(np.float32)][: 1 + options.return_lse]

    def run(
        self,
        q: Any,
        caches: tuple[Any, ...],
        block_table: Any,
        prefix_lens: Any,
        tree: Tree,
        scale: float,
        return_lse: bool,
        plan: Any,
        backend: str,
        out: Any,
        workspace: Workspace | None,
        stream: Any,
        device: Any,
    ) -> Any:
        require_tree(tree)
        if type(scale) is not float and not isinstance(scale, numbers.Real):
            raise TypeError(f"scale is a {type(scale).__name__}; it should be a Python number")
        if not 1e-30 < float(scale) < 1e30:
            raise ValueError(f"scale is {scale}; it should be positive and finite")
        if backend not in BACKENDS:
            raise ValueError(f"backend is {backend!r}; it should be one of {', '.join(map(repr, BACKENDS))}")
        cuts, cache_name = None, self.cache_names[0]
        if plan is not None:
            shape, cache_shape = tuple(shape_of("q", q)), shape_of(cache_name, caches[0])
            if len(shape) in (3, 4) and len(cache_shape) == self.cache_rank:  # else the shapes' own check says more
                cuts = cuts_of("plan", plan, Purpose(shape[:-2], *_heads(shape, cache_shape)))
        if isinstance(caches[0], np.ndarray):
            q, cuts = like_cache("q", q, cache_name, caches[0]), None
        elif isinstance(cuts, np.ndarray):
            cuts = None  # a plan made on the host says nothing that the kernel can't find itself
        inputs = (q, *caches, block_table, prefix_lens, tree.mask, tree.sizes, cuts)
        results = run(self, inputs, Options(float(scale), backend, bool(return_lse)), out, stream, device, workspace)
        return tuple(results) if return_lse else results[0]


def byte_strides(cache: Operand) -> list[int]:
    """Of its outer axes, for a tensor map. An axis of length 1 may have any stride, but a map's must be aligned."""
    pairs = zip(cache.shape[:-1], cache.layout.strides, strict=False)
    return [2 * stride if length > 1 else 128 for length, stride in pairs]


def _heads(q_shape: Shape, cache_shape: Shape) -> Heads:
    return Heads(q_shape[-2], cache_shape[2] if len(cache_shape) == 4 else None)


def _use_hopper(variant: Variant, caches: Sequence[Operand], backend: str, device: Device) -> bool:
    if device.arch != variant.only_arch or device.max_shared_bytes < variant.shared_bytes:
        problem = f"needs a Hopper GPU, and {device} is {device.name}"
    elif any(stride < 0 for cache in caches for stride in cache.layout.strides):
        problem = "can't take a cache with a negative stride"
    else:
        return backend != "portable"
    if backend == "hopper":
        raise ValueError(f"backend is 'hopper', which {problem}; use 'auto' or 'portable'")
    return False
