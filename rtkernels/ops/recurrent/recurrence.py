"""The recurrence of Gated DeltaNet, KDA and Mamba-2: over a tree, a text, or an accepted path."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from rtkernels.dispatch.operation import FLOAT32, Array, ArraySpec, Call, Serves, Shape, Step, Variant
from rtkernels.dispatch.run import run
from rtkernels.dispatch.structs import ARRAY, Struct
from rtkernels.ops.kv.layouts import HALF_TYPES, gpu_dtype
from rtkernels.ops.kv.store import check_flag, check_scale
from rtkernels.ops.layers.base import PIECE, check_width
from rtkernels.ops.recurrent.requests import REQUESTS, TOKENS, Route, Routed, path_arrays, tree_arrays
from rtkernels.ops.results import Accepted, Tree
from rtkernels.reference import recurrent as reference
from rtkernels.runtime.device import Device

MAX_KEY_SIZE, MAX_VALUE_SIZE = 256, 4096

_FILE, _THREADS, _LANES = "recurrent/recurrence.cuh", 128, 8
_ROWS = {128: (2, 4), MAX_KEY_SIZE: (2,)}
"""By the longest key: the rows of the state that a thread has a part of. Fewer are done sooner, and more do less."""
_MOST_HURRIED = 16
"""Nodes in all, with the fewer rows."""
_WALKS_BYTES = 8704
"""Room for `Walks`, which lists a tree's nodes."""
_BLOCKS_AN_SM = 6
"""A tree gets as many walkers as make so many."""
_ARGUMENTS = Struct(
    _FILE,
    "Recurrence<rtkernels::bf16>",
    **dict.fromkeys(("q", "k", "v", "g", "beta", "state", "out", "parents", "first_child", "mask"), ARRAY),
    requests=REQUESTS,
    **dict.fromkeys(("heads", "group", "key_size", "value_size", "channel_decay", "delta", "normalize"), "int32"),
    scale="float32",
)
_STATE = ArraySpec(("float32",), batched=False, alignment=16)


class Options(NamedTuple):
    scale: float
    delta: bool
    normalize: bool
    after_commit: bool = False


def _variant(route: Route, dtype: str, most: int, rows: int) -> Variant:
    teams, entry = _THREADS // _LANES, "walk_tree" if route == Route.TREE else "advance"
    shared = teams * 4 * (3 * most + teams * rows + 8) + (_WALKS_BYTES if route == Route.TREE else 0)
    entry += f"<{HALF_TYPES[dtype]}, {most // 64}, {rows}, {_THREADS}, {shared}>"
    return Variant(_FILE, entry, _THREADS, shared, serves=Serves(dtype))


class Recurrence(Routed):
    options = Options

    def __init__(self, route: Route) -> None:
        self._variants = {
            (dtype, most, rows): _variant(route, dtype, most, rows)
            for dtype in HALF_TYPES
            for most, choices in _ROWS.items()
            for rows in choices
        }
        self.variants = tuple(self._variants.values())
        tokens = {"k": TOKENS, "v": TOKENS, "g": FLOAT32, "beta": FLOAT32}
        super().__init__(
            "recurrence", route, tokens if route == Route.PATH else {"q": TOKENS, **tokens}, "state", _STATE
        )

    def output_shapes(self, call: Call, options: Options) -> Sequence[Shape]:
        nodes, heads, _ = call.split_batch(call.v, "N, H, V")
        value_size = check_width(call.v, "N, H, V", PIECE, MAX_VALUE_SIZE)
        key_size, key_heads = check_width(call.k, "N, Hk, K", PIECE, MAX_KEY_SIZE), call.k.shape[-2]
        tokens = (*call.batch_shape, nodes)
        call.k.expect((*tokens, key_heads, key_size), "to match v")
        call.k.expect_dtype_of(call.v)
        if not key_heads or heads % key_heads:
            raise ValueError(f"v has {heads} heads; that should be a multiple of k's {key_heads}")
        decays = key_size if call.g.shape[-1:] == (key_size,) and len(call.g.shape) == len(call.k.shape) else 1
        call.g.expect((*tokens, heads, decays), "or with a decay for each of a key's channels")
        call.beta.expect((*tokens, heads), "one value a head")
        call.state.expect((*call.state.shape[:1], heads, value_size, key_size), "to match v and k")
        self.check_route(call, nodes)
        if self.route == Route.PATH:
            return []
        call.q.expect(call.k.shape, "like k")
        call.q.expect_dtype_of(call.v)
        return [call.v.shape]

    def output_dtype(self, call: Call, name: str, options: Options) -> str:
        return call.v.layout.dtype_name

    def steps(self, call: Call, options: Options, device: Device) -> Sequence[Step]:
        (nodes, heads, value_size), (key_heads, key_size) = call.v.shape[-3:], call.k.shape[-2:]
        most = min(most for most in _ROWS if key_size <= most)
        is_hurried = call.batch * nodes <= _MOST_HURRIED if self.route == Route.TREE else call.batch == 1
        rows = _ROWS[most][0 if is_hurried else -1]
        variant = self._variants[gpu_dtype(call.v), most, rows]
        if not call.v.layout.size:
            return []
        arrays = ("q", "k", "v", "g", "beta", "state", "parents", "first_child", "mask")
        arguments = _ARGUMENTS(
            **{name: getattr(call, name, None) for name in arrays},
            out=call.outputs.get("mixed"),
            requests=self.requests(call, nodes, options.after_commit),
            heads=heads,
            group=heads // key_heads,
            key_size=key_size,
            value_size=value_size,
            channel_decay=call.g.shape[-1] > 1,
            **{name: getattr(options, name) for name in ("scale", "delta", "normalize")},
        )
        blocks = heads * -(-value_size // (_THREADS // _LANES * rows))
        walkers = -(-_BLOCKS_AN_SM * device.sm_count // (blocks * call.batch)) if self.route == Route.TREE else 1
        return [Step(variant, (blocks, min(walkers, nodes), call.batch), [arguments])]

    def reference(self, arrays: Sequence[Array], options: Options) -> Sequence[Array]:
        given = self.named(arrays)
        mixed, inputs = np.zeros_like(given.v), (getattr(given, "q", given.k), given.k, given.v, given.g, given.beta)
        for request, state, nodes, parents in self.each_request(given):
            tokens = [one[request, nodes] for one in inputs]
            mixed[request, nodes], last = reference.recurrence(tokens, state, parents, *options[:3])
            if self.route != Route.TREE:
                state[...] = last
        return [mixed] * len(self.outputs)


_TREE, _EXTEND, _COMMIT = map(Recurrence, Route)


def _options(scale: Any, delta: Any, normalize: Any) -> Options:
    return Options(check_scale("scale", scale), check_flag("delta", delta), check_flag("normalize", normalize))


def tree_recurrence(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    slots: Any,
    tree: Tree,
    *,
    scale: float = 1.0,
    delta: bool = True,
    normalize: bool = False,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """The outputs [B, N, H, V] of a recurrent layer, in which a node follows its ancestors. Changes no input.

    With a head's state S of [V, K], a token does `S *= exp(g); S += beta (v - S k) k'`, and gives `scale S q`.
    `delta=False` leaves out `- S k`. `normalize` first divides q and k by `sqrt(their sum of squares + 1e-6)`.

    `q` and `k` [B, N, Hk, K] and `v` [B, N, H, V] are bfloat16 or float16, or on the CPU float32. H is a multiple of
    Hk, K and V are multiples of 8, and K is at most 256. `g` [B, N, H, 1 or K], `beta` [B, N, H] and `state`
    [slots, H, V, K] are float32. A new text's state is zeros.

    Request b has `state[slots[b]]`. Unused nodes get zeros, and so does a request whose slot is negative. A node has
    the bits that `extend_recurrence` gives for its path.
    """
    inputs = (q, k, v, g, beta, state, slots, *tree_arrays(tree))
    return run(_TREE, inputs, _options(scale, delta, normalize), out, stream, device)[0]


def extend_recurrence(
    q: Any,
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    slots: Any,
    counts: Any,
    *,
    scale: float = 1.0,
    delta: bool = True,
    normalize: bool = False,
    out: Any = None,
    stream: Any = None,
    device: Any = None,
) -> Any:
    """`tree_recurrence` of consecutive tokens, such as a prompt's: the first `counts[b]` of each row, one by one.
    `state` moves past them, so no two requests may have one slot."""
    inputs = (q, k, v, g, beta, state, slots, counts)
    return run(_EXTEND, inputs, _options(scale, delta, normalize), out, stream, device)[0]


def commit_recurrence(
    k: Any,
    v: Any,
    g: Any,
    beta: Any,
    state: Any,
    slots: Any,
    accepted: Accepted,
    *,
    delta: bool = True,
    normalize: bool = False,
    after_commit: bool = False,
    stream: Any = None,
    device: Any = None,
) -> None:
    """Move `state` past the accepted path of the nodes that `tree_recurrence` was given, with the same options.

    `after_commit` promises that the stream's last kernel is a `commit_conv` or `commit_recurrence` of another state.
    The two then run side by side.
    """
    inputs = (k, v, g, beta, state, slots, *path_arrays(accepted))
    options = _options(1.0, delta, normalize)._replace(after_commit=check_flag("after_commit", after_commit))
    run(_COMMIT, inputs, options, None, stream, device)
