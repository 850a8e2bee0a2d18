"""A step of one DeepSeek-V4 attention layer in a graph, with its indexer on a second stream.

Its inputs are random, in place of a model's projections. `--no-wait` plants a bug: the indexer no longer waits for
the step's slots, and may store in the last step's. The canary here sees that, and so does RTKERNELS_DEBUG=races.
"""

import sys
from typing import Any

import numpy as np

import rtkernels as rk
from rtkernels import debug

PAGE, RATE, WINDOW, WIDTH, KEY = 16, 4, 128, 512, 128
PARENTS, STEPS = [-1, 0, 0, 1, 2, 3, 3, 5], 2


class Layer:
    def __init__(self, main: rk.Stream, parents: Any, prefix: int, heads: int, index_heads: int, top_k: int) -> None:
        rng, nodes = np.random.default_rng(0), len(parents)

        def random(*shape: int, dtype: str = "bfloat16") -> rk.DeviceArray:
            return rk.to_device(rng.standard_normal(shape, np.float32), dtype)

        most = prefix + STEPS * nodes
        pages, entry_pages = most // PAGE + 1, (most // RATE + nodes) // PAGE + 1
        self.table, self.entry_table = (rk.to_device(rng.permutation(n)[None]) for n in (pages, entry_pages))
        self.lengths, self.top_k = rk.to_device([prefix], "int32"), top_k
        self.main, self.side = main, rk.Stream()
        self.tree = rk.tree_from_parents(rk.to_device([range(nodes)]), rk.to_device([parents]))
        self.positions, self.slots = (rk.empty((1, nodes), "int32").fill(-1) for _ in range(2))
        angles = np.arange(most)[:, None] * 160000.0 ** -np.linspace(0, 1, 32, endpoint=False)
        self.cos_sin = rk.to_device(np.hstack([np.cos(angles), np.sin(angles)]), "float32")

        self.window = random(pages, PAGE, WIDTH)
        self.entries, self.keys = random(entry_pages, PAGE, WIDTH), random(entry_pages, PAGE, KEY)
        # By an entry's width. An engine keeps only the last pages of the gates and values, as of the window.
        self.recent = {width: random(2, pages, PAGE, 1, 2 * width) for width in (WIDTH, KEY)}
        self.projected = {width: random(2, 1, nodes, 1, 2 * width) for width in (WIDTH, KEY)}
        self.biases = {width: random(RATE, 2 * width, dtype="float32") for width in (WIDTH, KEY)}
        self.norms = {width: random(width) for width in (WIDTH, KEY)}
        self.q, self.kv = random(1, nodes, heads, WIDTH), random(1, nodes, WIDTH)
        self.index_q, self.sinks = random(1, nodes, index_heads, KEY), random(heads, dtype="float32")
        self.index_weights = random(1, nodes, index_heads, dtype="float32")

    def place(self) -> tuple[Any, Any]:
        return rk.tree_slots(self.tree, self.table, self.lengths, PAGE, out=(self.positions, self.slots))

    def verify(self, wait: bool = True) -> Any:
        """The attention of every node, [1, N, H, 512]."""
        self.side.wait(self.main)  # by which it joins the graph
        positions, slots = self.place()
        if wait:
            self.side.wait(self.main)
        with self.side:
            self._compress(KEY, slots)

        self._compress(WIDTH, slots)
        rk.store_shared_kv(self.kv, self.norms[WIDTH], self.cos_sin, positions, slots, self.window)
        window = self.window.reshape(-1, PAGE, 1, WIDTH)
        paged = (window, window, self.table, self.lengths, self.tree)
        options: dict[str, Any] = {"scale": WIDTH**-0.5, "return_lse": True}
        near, near_lse = rk.tree_attention(self.q, *paged, window=WINDOW, sinks=self.sinks, exact=True, **options)

        self.main.wait(self.side)
        index = (self.index_q, self.index_weights, self.keys, self.entry_table, self.lengths, self.tree)
        (chosen,), (lasts,) = rk.select_tokens(*index, self.top_k, rate=RATE)
        entries = self.entries.reshape(-1, 1, 1, WIDTH)
        o, lse = rk.block_attention(self.q[0, :, None], entries, entries, chosen, lasts, split=False, **options)
        return rk.merge_attention(near, near_lse, o[None, :, 0], lse[None, :, 0])

    def commit(self, accepted: rk.Accepted) -> None:
        """The path's tokens move into place, and so its unfinished group is kept. Its whole groups are pooled anew."""
        recent = [both[half] for both in self.recent.values() for half in range(2)]
        lengths = rk.compact_kv([self.window, *recent], accepted, self.table, self.lengths)
        for width in (WIDTH, KEY):
            self._pool(width, accepted)
        self.lengths.copy_from(lengths)

    def _compress(self, width: int, slots: Any) -> None:
        projected, recent = self.projected[width], self.recent[width]
        rk.store_kv(projected[0], projected[1], slots, recent[0], recent[1])
        self._pool(width, self.tree)

    def _pool(self, width: int, nodes: rk.Tree | rk.Accepted) -> None:
        gates, values = self.recent[width][:, :, :, 0]
        places = (self.table, self.lengths, nodes, self.entry_table, PAGE)
        x, positions, slots = rk.pool_entries(values, gates, self.biases[width], *places, overlap=True)
        store: Any = rk.store_index_k if width == KEY else rk.store_shared_kv
        store(x, self.norms[width], self.cos_sin, positions, slots, self.keys if width == KEY else self.entries)


def stray_slots(wait: bool) -> list[int]:
    """Where the indexer wrote, in any step, that wasn't a slot of that step's nodes."""
    with rk.Stream() as stream:
        layer = Layer(stream, PARENTS, prefix=150, heads=8, index_heads=8, top_k=16)
        canary, predicted = debug.CacheCanary(layer.recent[KEY][0]), rk.to_device([[1, 3, 0, 5, 0, 7, 0, 0]])
        with rk.capture() as graph:
            with canary.expecting(layer.slots):
                layer.verify(wait)
            layer.commit(rk.accept_tree(layer.tree, predicted))
        for _ in range(STEPS):
            graph.replay()
        return canary.changed()


if __name__ == "__main__":
    print("stray writes, by slot:", stray_slots(wait="--no-wait" not in sys.argv))
