"""This family's parts of the sanitizers' workload."""

import itertools
from unittest import mock

import numpy as np

import rtkernels as rk
from rtkernels.dispatch.run import plan_for
from rtkernels.ops.attention.config import FAR_FROM
from rtkernels.ops.attention.schedule import Grid
from rtkernels.runtime.device import get_device
from tests.ops.attention_cases import Case
from tests.ops.layers.cases import HALVES, normal


def _every_variant(backend, exact=False):
    shapes = (None, (3, 64), (1, 96), (1, 256), (1, 512))
    for (dtype, page_size), fp8, kv in itertools.product((("bfloat16", 16), ("float16", 4)), (False, True), shapes):
        case = Case.random([420, -1, 3], 9, 9 if kv else 5, page_size, dtype, kv=kv)
        case = case.in_fp8() if fp8 else case
        if kv:
            case = (case.as_block(causal=fp8 or exact) if page_size == 4 else case).using(
                300, sinks=True, soft_cap=20.0
            )
        o, lse = case.attend(*case.on_device(), return_lse=True, backend=backend, exact=exact)
        case.check(o.numpy(), lse.numpy())


def exact_attention():
    with mock.patch.dict(FAR_FROM, dict.fromkeys(FAR_FROM, 192)):
        for backend in ("auto", "portable"):
            _every_variant(backend, exact=True)
    plan_for.cache_clear()


def portable_attention_features():
    _every_variant("portable")


def hopper_attention_features():
    if get_device().arch == "sm_90a":
        _every_variant("hopper")
        plan_for.cache_clear()
        with mock.patch.object(Grid, "for_short", return_value=None):  # these tables are short
            _every_variant("hopper")
        plan_for.cache_clear()


def pooled_attention():
    rng, table, lens = np.random.default_rng(0), rk.to_device([[2, 0, 1], [3, 5, 4]]), rk.to_device([9, -1])
    tree = rk.tree_from_parents(*[rk.to_device([[-1, 0, 0, 2, 3, 1, 5]] * 2)] * 2)
    bias, cos_sin, lse = (rk.to_device(normal(rng, shape, "f")) for shape in ((4, 1024), (24, 64), (6, 8)))
    for dtype, nodes in itertools.product(HALVES, (tree, 7)):
        rows, cache = rk.to_device(normal(rng, (6, 8, 1024), dtype)), rk.empty((6, 8, 512), dtype)
        x, *where = rk.pool_entries(rows, rows, bias, table, lens, nodes, table, 8, overlap=True)
        rk.store_shared_kv(x, rows[0, 0, :512], cos_sin, *where, cache)
        rk.select_tokens(None, None, cache, table, lens, nodes, 3, rate=4)[0].numpy()
        rk.merge_attention(rows, lse, rows, lse).numpy()
    q, weights = rk.empty((2, 7, 3, 128), "bfloat16").fill(1), rk.empty((2, 7, 3)).fill(1)
    rk.select_tokens(q, weights, rk.empty((6, 8, 128), "bfloat16").fill(1), table, lens, tree, 1, rate=4)[0].numpy()


PARTS = (pooled_attention, exact_attention, portable_attention_features, hopper_attention_features)
