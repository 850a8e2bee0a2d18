"""This family's parts of the sanitizers' workload."""

import numpy as np

import rtkernels as rk


def fp8_stores():
    rng, fp8 = np.random.default_rng(0), "float8_e4m3fn"
    cos_sin, positions, slots = map(rk.to_device, (np.ones((5, 64), "f"), [4, 0, 5], [7, -1, 0]))
    for dtype in ("bfloat16", "float16", "float32"):
        x = rk.to_device(rng.standard_normal((3, 576)), dtype)
        rk.store_mla_kv(x, x[0, :512], cos_sin, positions, slots, rk.empty((2, 4, 576), fp8), cache_scale=0.1)
        rk.store_index_k(x[:, :128], x[0, :128], cos_sin, positions, slots, rk.empty((2, 4, 132), "uint8"))
        for keys in (rk.empty((2, 4, 132), "uint8"), rk.empty((2, 4, 128), "bfloat16")):
            rk.store_index_k(x[:, :128], x[0, :128], cos_sin, positions, slots, keys.fill(0), bias=x[1, :128])
            q, weights = rk.empty((1, 3, 5, 128), "bfloat16").fill(1), rk.empty((1, 3, 5), "float32").fill(1)
            for backend in ("auto", "portable"):
                rk.select_tokens(q, weights, keys, rk.to_device([[1, 0]]), 4, None, 6, backend=backend)[0].numpy()
        if dtype != "float32":
            rows = x.reshape(3, 12, 48)
            rk.store_kv(rows, rows, slots, rk.empty((2, 4, 12, 48), fp8), rk.empty((2, 4, 12, 48), fp8), k_scale=0.1)
            rk.store_kv(rows, rows, slots, rk.empty((2, 4, 12, 48), dtype), rk.empty((2, 4, 12, 48), dtype))


def trimming():
    tree = rk.tree_from_parents(rk.to_device([[1, 2, 3, 4, 5]] * 3), rk.to_device([[-1, 0, 0, 2, 3]] * 3))
    rk.trim_tree(tree, rk.to_device([[3, 1]] * 3), rk.to_device([6, 1, 8]), 4, max_position=7).numpy()


def large_trees():
    for nodes in (530, 1100):
        parents = rk.to_device([[-1] + [0] * (nodes - 1)])
        tree = rk.tree_from_parents(rk.to_device([list(range(nodes))]), parents)
        rk.tree_slots(tree, rk.to_device([[2, 0, 4, 3, 1]]), rk.to_device([5]), 256)[1].numpy()


PARTS = (fp8_stores, trimming, large_trees)
