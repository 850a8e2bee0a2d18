"""Which of a request's tokens a recurrent layer takes: a tree's nodes, a text's first tokens, or an accepted path."""

import enum
from collections.abc import Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from rtkernels.dispatch.operation import BITS, COUNT, INT32, Array, ArraySpec, Call, Operand, Operation, refuse_where
from rtkernels.dispatch.structs import ARRAY, INDICES, Filled, Struct
from rtkernels.ops.kv.layouts import HALF_TYPES
from rtkernels.ops.results import MAX_BUDGET, require_accepted, require_tree

TOKENS = ArraySpec((*HALF_TYPES, "float32"), alignment=16)
"""Only the CPU takes float32."""
REQUESTS = Struct(
    "recurrent/requests.cuh",
    "Requests",
    slots=INDICES,
    counts=INDICES,
    path=ARRAY,
    slot_count="int64",
    nodes="int32",
    most="int32",
    overlaps="int32",
)


class Route(enum.Enum):
    """Its value begins the operation's name."""

    TREE, TEXT, PATH = "tree", "extend", "commit"


_ROUTES = {
    Route.TREE: {"tree.sizes": COUNT, "tree.parents": INT32, "tree.first_child": INT32, "tree.mask": BITS},
    Route.TEXT: {"counts": COUNT},
    Route.PATH: {"accepted.counts": COUNT, "accepted.path": INT32},
}


def tree_arrays(tree: Any) -> tuple[Any, ...]:
    return require_tree(tree).sizes, tree.parents, tree.first_child, tree.mask


def path_arrays(accepted: Any) -> tuple[Any, ...]:
    return require_accepted(accepted).counts, accepted.path


class Routed(Operation):
    """Its inputs are the tokens', then `memory`, `slots` and the route's. Only a tree leaves the memory as it is."""

    def __init__(self, layer: str, route: Route, tokens: Mapping[str, ArraySpec], memory: str, spec: ArraySpec) -> None:
        self.name, self.route, self._memory = f"{route.value}_{layer}", route, memory
        self.inputs = {**tokens, memory: spec._replace(written=route != Route.TREE), "slots": COUNT, **_ROUTES[route]}
        self.outputs = {} if route == Route.PATH else {"mixed": TOKENS}
        self._first, self._counts = next(iter(tokens)), next(iter(_ROUTES[route]))
        super().__init__()

    def check_route(self, call: Call, nodes: int) -> None:
        call.expect_per_request(call.slots, call[self._counts])
        if self.route == Route.TREE:
            if nodes > MAX_BUDGET + 1:
                raise ValueError(f"{self._first} has {nodes} nodes; a tree has at most {MAX_BUDGET + 1}")
            for links in (call.parents, call.first_child):
                links.expect((*call.batch_shape, nodes), f"as {self._first} has {nodes} nodes")
            call.mask.expect((*call.batch_shape, nodes, -(-nodes // 32)), "a bit for each pair of nodes")
        if self.route == Route.PATH:
            call.path.expect((*call.batch_shape, *(call.path.shape[-1:] or (1,))), "a row for each request")

    def requests(self, call: Call, nodes: int, overlaps: bool) -> Filled:
        path: Operand | None = call.path if self.route == Route.PATH else None
        return REQUESTS(
            slots=call.slots,
            counts=call[self._counts],
            path=path,
            slot_count=call[self._memory].shape[0],
            nodes=nodes,
            most=path.shape[-1] if path else nodes,
            overlaps=overlaps,
        )

    def check_values(self, arrays: Sequence[Array], options: Any) -> None:
        given = dict(zip(self.inputs, arrays, strict=True))
        slots, counts, room = given["slots"], given[self._counts], len(given[self._memory])
        nodes = given[self._first].shape[1 - len(given[self._memory].shape)]
        most = given["accepted.path"].shape[-1] if self.route == Route.PATH else nodes
        refuse_where("slots", slots, slots >= room, f"{self._memory} has {room} slots")
        refuse_where(self._counts, counts, (counts < 0) | (counts > most), f"it should be from 0 to {most}")
        if self.route == Route.PATH:
            path = given["accepted.path"]
            refuse_where("accepted.path", path, path >= nodes, f"{self._first} has {nodes} nodes")

    def named(self, arrays: Sequence[Array]) -> Any:
        return SimpleNamespace(**{name.split(".")[-1]: one for name, one in zip(self.inputs, arrays, strict=True)})

    def each_request(self, given: Any) -> Iterator[tuple[int, Array, Array, Array]]:
        """For the reference: a request, its memory, the nodes to take, and their parents among those."""
        batch, counts = len(getattr(given, self._first)), given.sizes if self.route == Route.TREE else given.counts
        slots, counts = np.broadcast_to(given.slots, batch), np.broadcast_to(counts, batch)
        for request in np.flatnonzero((slots >= 0) & (counts > 0)).tolist():
            steps = np.arange(counts[request])
            nodes = given.path[request, steps].clip(0) if self.route == Route.PATH else steps
            parents = (
                given.parents[request, steps].clip(0).clip(max=steps - 1) if self.route == Route.TREE else steps - 1
            )
            yield request, getattr(given, self._memory)[slots[request]], nodes, parents
