"""What the attention operations share: their checks, their choice of kernel, and their launches."""

import math
import numbers
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.convert import as_array, shape_of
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
    refuse_where,
)
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, INDICES, Filled, Struct
from rtkernels.dispatch.workspace import Workspace
from rtkernels.ops.attention.config import FP8, GROUPED, GROUPED_KERNELS, Config, Kernels
from rtkernels.ops.attention.plan_attention import Purpose, split_points_of
from rtkernels.ops.attention.schedule import BATCH, MAX_SPLITS, Grid, Heads, block_mask, check_window, tree_mask
from rtkernels.ops.kv import paging
from rtkernels.ops.kv.layouts import HALF_TYPES
from rtkernels.runtime.device import Device

BACKENDS = ("auto", "portable", "hopper")

ROWS = ArraySpec((*HALF_TYPES, "float32"), alignment=16)
CACHE = ArraySpec((*HALF_TYPES, FP8, "float32"), batched=False, alignment=16)
PAGES = {"block_table": INDEX, "prefix_lens": COUNT}
TREE = {"tree.mask": BITS, "tree.sizes": COUNT, "plan": ArraySpec(("int32",), batched=False, optional=True)}

_RECORD = Struct("attention/schedule.cuh", f"ScheduleRecord<{GROUPED}>", points=ARRAY, row_tiles=ARRAY)
_OUTPUTS = Struct(
    "attention/outputs.cuh",
    f"Outputs<{GROUPED}, rtkernels::bf16>",
    o=ARRAY,
    lse=ARRAY,
    fractions=ARRAY,
    partial_rows=ARRAY,
    record=_RECORD,
    columns="int32",
)
_TRANSFORM = Struct("attention/softmax.cuh", "ScoreTransform", scale="float32", cap_log2="float32")
_PROBLEM = Struct(
    "attention/problem.cuh",
    f"Problem<{GROUPED_KERNELS['bfloat16', 'bfloat16', 128].hopper_config}>",
    batch=BATCH,
    out=_OUTPUTS,
    q=ARRAY,
    keys=ARRAY,
    values=ARRAY,
    block_table=INDICES,
    plan=ARRAY,
    sinks=ARRAY,
    transform=_TRANSFORM,
    value_scale="float32",
    pages="int32",
    page_shift="int32",
)


class Options(NamedTuple):
    scale: float
    backend: str
    return_lse: bool
    k_scale: float
    v_scale: float
    window: int | None
    soft_cap: float | None
    causal: bool


def check_options(
    scale: Any,
    backend: Any,
    return_lse: Any,
    k_scale: Any,
    v_scale: Any,
    window: Any = None,
    soft_cap: Any = None,
    causal: Any = True,
) -> Options:
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; it should be one of {', '.join(map(repr, BACKENDS))}")
    scale, k_scale, v_scale = positive("scale", scale), positive("k_scale", k_scale), positive("v_scale", v_scale)
    positive("scale times the cache's scale", scale * k_scale)
    if soft_cap is not None:
        soft_cap = positive("soft_cap", soft_cap)
        positive("scale over soft_cap", scale * k_scale / soft_cap)
    return Options(scale, backend, bool(return_lse), k_scale, v_scale, check_window(window), soft_cap, bool(causal))


def positive(name: str, value: Any) -> float:
    if type(value) is not float and not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is a {type(value).__name__}; it should be a Python number")
    if not 1e-30 < float(value) < 1e30:
        raise ValueError(f"{name} is {value}; it should be positive and finite, between 1e-30 and 1e30")
    return float(value)


class Attention(Operation):
    """Its inputs are "q", one or two caches and PAGES, and then TREE and "sinks" if it takes them."""

    outputs = {"o": ROWS, "lse": FLOAT32}
    options = Options
    cache_names: tuple[str, ...]
    kernels: Mapping[tuple[str, str, int], Kernels]

    def __init__(self) -> None:
        self.variants = [
            one for each in self.kernels.values() for one in (each.portable, each.hopper, each.merge, each.short) if one
        ]
        self.has_tree = "tree.mask" in self.inputs
        super().__init__()

    def check_widths(self, call: Call) -> int:
        """Check the shapes of q and the caches, and return the output's width."""
        raise NotImplementedError

    def page_map(self, cache: Operand, config: Config) -> TensorMap:
        """How the Hopper kernel sees a cache."""
        raise NotImplementedError

    def attend_on_cpu(self, arrays: Sequence[Array], options: Options, precision: type) -> tuple[Array, Array]:
        """The output and the log-sum-exp."""
        raise NotImplementedError

    def outputs_for(self, options: Options) -> Mapping[str, ArraySpec]:
        return self.outputs if options.return_lse else {"o": ROWS}

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        self._check_query_batch(call)
        width, q, (keys, *values) = self.check_widths(call), call.q, self._caches(call)
        nodes = q.shape[-3]
        paging.check_page_size(f"{keys.name}'s page size", keys.shape[1])
        for operand in values if keys.layout.dtype_name == FP8 else (q, *values):
            operand.expect_dtype_of(keys)
        paging.check_table_shape(call, call.block_table)
        call.expect_per_request(call.prefix_lens)
        if self.has_tree:
            call.mask.expect((*call.batch_shape, nodes, -(-nodes // 32)), f"as q has {nodes} nodes")
            call.expect_per_request(call.sizes)
        return [(*q.shape[:-1], width), q.shape[:-1]][: 1 + options.return_lse]

    def output_dtype(self, call: Call, name: str, options: Any) -> str | None:
        return call.q.layout.dtype_name if name == "o" else None

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        q, caches = call.q, self._caches(call)
        if q.layout.dtype == np.float32:
            raise TypeError(
                "q is float32, which only the CPU takes. On a GPU it should be bfloat16 or float16, and the cache of "
                f"that type or {FP8}"
            )
        kernels = self.kernels[q.layout.dtype_name, caches[0].layout.dtype_name, q.shape[-1]]
        nodes, heads, (pages, page_size) = q.shape[-3], _heads(q.shape, caches[0].shape), caches[0].shape[:2]
        capacity, on_hopper = (
            call.block_table.shape[-1] * page_size,
            _use_hopper(kernels, caches, options.backend, device),
        )
        reach = min(capacity, (options.window or capacity) + nodes)
        short = Grid.for_short(call.batch, nodes, heads, reach, device) if on_hopper and kernels.short else None
        grid = short or Grid.choose(call.batch, nodes, heads, device)
        if self.has_tree:
            sizes, mask = call.sizes, tree_mask(call.mask, nodes, options.window)
        else:
            sizes, mask = None, block_mask(nodes, options.window, options.causal)
        batch = grid.batch(call, sizes, mask, nodes, heads, capacity)

        o, partial_rows = call.outputs["o"], min(nodes * heads.group, heads.tiling.rows)
        scratch = _scratch(call, partial_rows, kernels.value_width, device)
        outputs = _OUTPUTS(o=o, lse=call.outputs.get("lse"), columns=o.shape[-1], **scratch)
        problem = _PROBLEM(
            batch=batch,
            out=outputs,
            q=q,
            keys=caches[0],
            values=caches[1] if caches[1:] else None,
            block_table=call.block_table,
            plan=getattr(call, "plan", None),
            sinks=getattr(call, "sinks", None),
            transform=_score_transform(options),
            value_scale=options.v_scale,
            pages=pages,
            page_shift=page_size.bit_length() - 1,
        )

        if short and kernels.short:
            blocks = (1, short.splits, call.batch * short.units_per_request)
            return [Step(kernels.short, blocks, (problem,), (1, short.splits) if short.splits > 1 else None)]
        if on_hopper:
            config = kernels.hopper_config
            maps = [self.page_map(one, config) if 0 < config.least_tma_page <= page_size else None for one in caches]
            steps = [Step(kernels.hopper, (grid.unit_blocks, grid.splits), (problem, *maps))]
        else:
            steps = [Step(kernels.portable, (grid.unit_blocks, grid.splits), (problem,))]
        if grid.splits > 1:
            steps.append(
                Step(kernels.merge, (grid.unit_blocks, grid.splits - 1, kernels.merge_blocks), (batch, outputs))
            )
        return steps

    def check_values(self, arrays: Sequence[Array], options: Options) -> None:
        named = dict(zip(self.inputs, arrays, strict=True))
        table, prefix_lens = named["block_table"], named["prefix_lens"].astype(np.int64)
        nodes, (pages, page_size) = arrays[0].shape[-3], arrays[1].shape[:2]
        sizes = named.get("tree.sizes", np.array(nodes))
        refuse_where("tree.sizes", sizes, (sizes < 0) | (sizes > nodes), f"it should be from 0 to N = {nodes}")
        if (sinks := named.get("sinks")) is not None:
            refuse_where("sinks", sinks, ~(sinks < np.inf), "it should be finite, or -inf for none")
        if options.window is not None:  # pages before the window may have been freed
            first_page = (prefix_lens.reshape((-1, 1) if table.ndim > 1 else 1) - options.window + 1) // page_size
            table = np.where(np.arange(table.shape[-1]) < first_page, 0, table)
        paging.check_pages(table, np.where((prefix_lens < 0) | (sizes == 0), 0, prefix_lens + sizes), pages, page_size)

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        dtype = arrays[0].dtype
        o, lse = self.attend_on_cpu(arrays, options, np.float32 if dtype == np.float32 else np.float64)
        return [o.astype(dtype, copy=False), lse.astype(np.float32)][: 1 + options.return_lse]

    def split_points(self, plan: Any, q: Any, cache: Any, window: int | None) -> Any:
        """The input "plan", from the caller's."""
        if plan is None or q is None or cache is None:
            return None
        shape, cache_shape = tuple(shape_of("q", q)), shape_of(self.cache_names[0], cache)
        if len(shape) not in (3, 4) or len(cache_shape) != 2 + len(self.cache_names):
            return None  # the shapes' own check says more
        points = split_points_of(plan, Purpose(shape[:-2], *_heads(shape, cache_shape), window))
        return None if isinstance(cache, np.ndarray) else points

    def run(
        self, inputs: tuple[Any, ...], options: Options, out: Any, workspace: Workspace | None, stream: Any, device: Any
    ) -> Any:
        q, cache = inputs[:2]
        for name, one in zip(self.cache_names, inputs[1:], strict=False):
            if isinstance(one, np.ndarray) and one.dtype.name not in CACHE.dtypes:  # a whole cache is never converted
                raise TypeError(f"{name} is {one.dtype}; it should be {' or '.join(CACHE.dtypes)}")
        if isinstance(cache, np.ndarray) and cache.dtype.name in HALF_TYPES and isinstance(q, (list, np.ndarray)):
            q = as_array("q", q)  # host queries of a wider type are rounded to the cache's
            inputs = (q.astype(cache.dtype) if q.dtype in ("float32", "float64") else q, *inputs[1:])
        results = run(self, inputs, options, out, stream, device, workspace)
        return tuple(results) if options.return_lse else results[0]

    def _caches(self, call: Call) -> list[Operand]:
        return [getattr(call, name) for name in self.cache_names]

    def _check_query_batch(self, call: Call) -> None:
        """Engines often hold queries as [tokens, H, D]. That could pass for one request, and others would be blamed."""
        q, table = call.q.shape, call.block_table.shape
        others_agree = not self.has_tree or call.mask.shape[:-2] == table[:-1]
        if len(table) == 2 and q[:-3] != table[:1] and others_agree:
            raise ValueError(
                f"q has shape {list(q)}; it should be [{table[0]}, N, H, D], as block_table has {table[0]} requests"
            )


def byte_strides(cache: Operand) -> list[int]:
    """Of its outer axes, for a tensor map. An axis of length 1 may have any stride, but a map's must be aligned."""
    pairs = zip(cache.shape[:-1], cache.layout.strides, strict=False)
    return [cache.layout.dtype.itemsize * stride if length > 1 else 128 for length, stride in pairs]


def _scratch(call: Call, rows: int, width: int, device: Device) -> dict[str, Any]:
    """A block leaves at most two partial results, and a smaller call never needs more room for them.

    The short kernel uses none, but a Workspace that has served one context must serve any.
    """
    points, row_tiles = call.scratch((MAX_SPLITS + 1, 2), "int32"), call.scratch((device.sm_count, 4), "int32")
    return {
        "record": _RECORD(points=points, row_tiles=row_tiles),
        "fractions": call.scratch((2 * device.sm_count, rows, width), "float16"),
        "partial_rows": call.scratch((2 * device.sm_count, rows, 4), "float32"),
    }


def _heads(q_shape: Shape, cache_shape: Shape) -> Heads:
    return Heads(q_shape[-2], cache_shape[2] if len(cache_shape) == 4 else None)


def _score_transform(options: Options) -> Filled:
    scale, cap, log2_e = options.scale * options.k_scale, options.soft_cap, math.log2(math.e)
    if cap is None:
        return _TRANSFORM(scale=scale * log2_e, cap_log2=0)
    return _TRANSFORM(scale=scale / cap, cap_log2=cap * log2_e)


def _use_hopper(kernels: Kernels, caches: Sequence[Operand], backend: str, device: Device) -> bool:
    if device.arch != kernels.hopper.only_arch or device.max_shared_bytes < kernels.hopper.shared_bytes:
        problem = f"needs a Hopper GPU, and {device} is {device.name}"
    elif any(stride < 0 for cache in caches for stride in cache.layout.strides):
        problem = "can't take a cache with a negative stride"
    else:
        return backend != "portable"
    if backend == "hopper":
        raise ValueError(f"backend is 'hopper', which {problem}; use 'auto' or 'portable'")
    return False
