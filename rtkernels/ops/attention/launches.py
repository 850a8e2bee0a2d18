"""Which kernels serve a call of attention, and their arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from rtkernels.dispatch.operation import Call, Operand, Step, TensorMap
from rtkernels.dispatch.structs import ARRAY, INDICES, Filled, Struct
from rtkernels.ops.attention.config import FAR_FROM, GROUPED, GROUPED_KERNELS, Config, Kernels
from rtkernels.ops.attention.options import Options
from rtkernels.ops.attention.schedule import BATCH, MAX_SPLITS, Grid, Heads, block_mask, tree_mask
from rtkernels.runtime.device import Device

_SPAN, _NEVER = 256, 2**31 - 1
_NEAR_RANK_BITS = (3, 2)
"""The base-2 logarithms of the near kernel's clusters. Smaller ones gain less than they cost."""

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


class Launches:
    def __init__(
        self,
        call: Call,
        options: Options,
        device: Device,
        caches: Sequence[Operand],
        kernels: Kernels,
        page_map: Callable[[Operand, Config], TensorMap],
    ) -> None:
        self.call, self.options, self.device, self.caches, self.kernels = call, options, device, caches, kernels
        self.page_map, self.on_hopper = page_map, _use_hopper(kernels, caches, options.backend, device)
        self.nodes, self.heads = call.q.shape[-3], Heads.of(call.q.shape, caches[0].shape)
        self.pages, self.page_size = caches[0].shape[:2]
        self.capacity = call.block_table.shape[-1] * self.page_size

    def balanced(self) -> list[Step]:
        """The short kernel, or a planned one and the merge. A Workspace that has served either must serve both."""
        call, kernels, device, nodes, heads = self.call, self.kernels, self.device, self.nodes, self.heads
        outputs = self._outputs(slots=2 * device.sm_count, rows=min(nodes * heads.group, heads.tiling.rows))
        reach, sinks = min(self.capacity, (self.options.window or self.capacity) + nodes), getattr(call, "sinks", None)
        if not self.options.split:
            whole = Grid.choose(call.batch, nodes, heads, device)._replace(whole_units=True)
            return [self._planned(whole, self._problem(self._batch(whole), outputs, sinks))]
        if self.on_hopper and kernels.short and (grid := Grid.for_short(call.batch, nodes, heads, reach, device)):
            problem = self._problem(self._batch(grid), outputs, sinks)
            blocks = (1, grid.splits, call.batch * grid.units_per_request)
            return [Step(kernels.short, blocks, (problem,), (1, grid.splits) if grid.splits > 1 else None)]
        batch = self._batch(grid := Grid.choose(call.batch, nodes, heads, device))
        merge = Step(kernels.merge, (grid.unit_blocks, grid.splits - 1, kernels.merge_blocks), (batch, outputs))
        return [self._planned(grid, self._problem(batch, outputs, sinks)), *[merge] * (grid.splits > 1)]

    def exact(self) -> list[Step]:
        """A planned kernel for the far tokens, if a query can have any, and then the near kernel."""
        call, kernels, nodes, heads = self.call, self.kernels, self.nodes, self.heads
        far_from = FAR_FROM[call.q.shape[-1]]
        has_far = min(self.capacity, self.options.window or self.capacity) > far_from
        grid = Grid.choose(call.batch, nodes, heads, self.device)._replace(
            strand_bits=heads.strand_bits, whole_units=True
        )
        kv_heads, rows = heads.kv or 1, nodes * heads.group
        outputs = self._outputs(slots=call.batch * kv_heads << grid.strand_bits if has_far else 0, rows=rows)
        batch = self._batch(grid, far_from if has_far else _NEVER)
        kernel = kernels.hopper_near if self.on_hopper else kernels.portable_near
        group_rows, groups = heads.near_grid(call.batch, nodes, self.device.sm_count)
        shares = kernel.only_arch and kernels.value_width <= _SPAN and group_rows <= heads.group
        fitting = (bits for bits in _NEAR_RANK_BITS if groups << bits <= self.device.sms_for_clusters(1 << bits))
        rank_bits = next(fitting, 0) if shares else 0
        blocks = (-(-rows // group_rows) * -(-kernels.value_width // _SPAN) << rank_bits, kv_heads, call.batch)
        arguments = (self._problem(batch, outputs, getattr(call, "sinks", None)), group_rows, rank_bits)
        near = Step(kernel, blocks, arguments, 1 << rank_bits if rank_bits else None)
        return [self._planned(grid, self._problem(batch, outputs, None)), near] if has_far else [near]

    def _planned(self, grid: Grid, problem: Filled) -> Step:
        if not (self.on_hopper and self.kernels.hopper):
            return Step(self.kernels.portable, (grid.unit_blocks, grid.splits), (problem,))
        config = self.kernels.hopper_config
        by_tma = 0 < config.least_tma_page <= self.page_size
        maps = [self.page_map(cache, config) if by_tma else None for cache in self.caches]
        kernel = self.kernels.exact_hopper if self.options.exact else self.kernels.hopper
        assert kernel
        return Step(kernel, (grid.unit_blocks, grid.splits), (problem, *maps))

    def _batch(self, grid: Grid, far_from: int = 0) -> Filled:
        call, window, chunked = self.call, self.options.window, self.options.chunked
        if (sizes := getattr(call, "sizes", None)) is None:
            mask = block_mask(self.nodes, window, chunked, self.options.causal, far_from)
        else:
            mask = tree_mask(call.mask, self.nodes, window, chunked, far_from)
        return grid.batch(call, sizes, mask, self.nodes, self.heads, self.capacity)

    def _outputs(self, slots: int, rows: int) -> Filled:
        """With room for so many partial results."""
        call, o = self.call, self.call.outputs["o"]
        scratch: dict[str, Any] = dict.fromkeys(("record", "fractions", "partial_rows"))
        if slots:
            points = call.scratch((MAX_SPLITS + 1, 2), "int32")
            scratch["record"] = _RECORD(points=points, row_tiles=call.scratch((self.device.sm_count, 4), "int32"))
            scratch["fractions"] = call.scratch((slots, rows, self.kernels.value_width), "float16")
            scratch["partial_rows"] = call.scratch((slots, rows, 4), "float32")
        return _OUTPUTS(o=o, lse=call.outputs.get("lse"), columns=o.shape[-1], **scratch)

    def _problem(self, batch: Filled, outputs: Filled, sinks: Operand | None) -> Filled:
        return _PROBLEM(
            batch=batch,
            out=outputs,
            q=self.call.q,
            keys=self.caches[0],
            values=self.caches[1] if self.caches[1:] else None,
            block_table=self.call.block_table,
            plan=getattr(self.call, "plan", None),
            sinks=sinks,
            transform=_score_transform(self.options),
            value_scale=self.options.v_scale,
            pages=self.pages,
            page_shift=self.page_size.bit_length() - 1,
        )


def _score_transform(options: Options) -> Filled:
    scale, cap, log2_e = options.scale * options.k_scale, options.soft_cap, math.log2(math.e)
    if cap is None:
        return _TRANSFORM(scale=scale * log2_e, cap_log2=0)
    return _TRANSFORM(scale=scale / cap, cap_log2=cap * log2_e)


def _use_hopper(kernels: Kernels, caches: Sequence[Operand], backend: str, device: Device) -> bool:
    if device.arch != "sm_90a" or device.max_shared_bytes < (kernels.hopper or kernels.hopper_near).shared_bytes:
        problem = f"needs a Hopper GPU, and {device} is {device.name}"
    elif any(stride < 0 for cache in caches for stride in cache.layout.strides):
        problem = "can't take a cache with a negative stride"
    else:
        return backend != "portable"
    if backend == "hopper":
        raise ValueError(f"backend is 'hopper', which {problem}; use 'auto' or 'portable'")
    return False
