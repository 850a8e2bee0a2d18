"""The paged cache: tree_slots, the stores and compact_kv, on shuffled pages of 64 tokens."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

import rtkernels as rk
from tools.benchmark.measure import Peers, Row, check, device_us, launch_floor_us, torch_us

PAGE_SIZE = 64
LAYERS = 61
MOVED = 8
MAX_POSITION = 32768
H100_COPY_BYTES_PER_US = 3.0e6
STORES: dict[str, tuple[Callable[..., None], int, int, str]] = {  # the widths of x and of the cache, and its type
    "store_mla_kv": (rk.store_mla_kv, 576, 576, "bfloat16"),
    "store_index_k, bf16": (rk.store_index_k, 128, 128, "bfloat16"),
    "store_index_k, fp8": (rk.store_index_k, 128, 132, "uint8"),
}


def rows(peers: Peers) -> Iterator[Row]:
    floor = launch_floor_us()
    for batch in (1, 32):
        yield _slots(peers, batch, floor)
    for name in STORES:
        for tokens in (64, 262144):
            yield _store(peers, name, tokens, floor)
    for stored in ("bfloat16", "float8_e4m3fn"):
        for tokens in (64, 65536):
            yield _store_kv(stored, tokens, floor)
    for batch, target in ((1, 3), (32, 20)):
        yield from _compact(peers, batch, target, floor)


def random_bf16(shape: tuple[int, ...]) -> rk.DeviceArray:
    """It repeats after about a million values, as the host is slow to draw more."""
    array = rk.empty(shape, "bfloat16")
    flat, done = array.reshape(-1), min(array.size, 1_000_003)
    flat[:done].copy_from(np.random.default_rng(0).standard_normal(done, np.float32))
    while done < array.size:
        flat[done : 2 * done].copy_from(flat[: min(done, array.size - done)])
        done *= 2
    return array


def _slots(peers: Peers, batch: int, floor: float) -> Row:
    rng = np.random.default_rng(batch)
    host = rk.tree_from_parents(np.zeros((batch, 65), int), [(np.arange(65) - 1) // 2] * batch, device="cpu")
    arrays = [rng.permutation(batch * 128).reshape(batch, 128), rng.integers(0, 8000, batch)]
    tree = rk.tree_from_parents(rk.to_device(host.tokens), rk.to_device(host.parents))
    table, lengths = (rk.to_device(array, np.int32) for array in arrays)
    out, expected = (
        rk.tree_slots(tree, table, lengths, PAGE_SIZE),
        rk.tree_slots(host, arrays[0], arrays[1], PAGE_SIZE, device="cpu"),
    )
    check(np.array_equal(out, expected), "tree_slots")
    ours, times = device_us(lambda: rk.tree_slots(tree, table, lengths, PAGE_SIZE, out=out)), {}

    if torch := peers.torch:
        depths, sizes, pages, prefixes = map(
            torch.from_dlpack, (tree.depths, tree.sizes[:, None], table, lengths[:, None])
        )
        nodes = torch.arange(65, device="cuda")

        def slots() -> Any:
            tokens = prefixes + nodes
            found = pages.gather(1, tokens // PAGE_SIZE) * PAGE_SIZE + tokens % PAGE_SIZE
            return prefixes + depths, torch.where(nodes < sizes, found, -1)

        check(np.array_equal(slots()[1].cpu(), expected[1]), "torch's slots")
        times["torch"] = torch_us(torch, slots)
    return Row("tree_slots", f"batch {batch}, 65 nodes", ours, "us", None, floor, times)


def store_arguments(name: str, tokens: int) -> list[rk.DeviceArray]:
    """Runs of 64 tokens, each at a position of its own, and so across two pages."""
    _, width, stored_width, dtype = STORES[name]
    rng, runs = np.random.default_rng(tokens), tokens // PAGE_SIZE
    positions = rng.integers(0, MAX_POSITION - PAGE_SIZE, (runs, 1)) + np.arange(PAGE_SIZE)
    table = rng.permutation(2 * runs).reshape(runs, 2)
    pages = np.take_along_axis(table, positions // PAGE_SIZE - positions[:, :1] // PAGE_SIZE, 1)
    angles = np.arange(MAX_POSITION, dtype=np.float32)[:, None] * 1e4 ** -(np.arange(32, dtype=np.float32) / 32)
    return [
        random_bf16((runs, PAGE_SIZE, width)),
        rk.to_device(rng.uniform(0.5, 1.5, min(width, 512)), "bfloat16"),
        rk.to_device(np.hstack([np.cos(angles), np.sin(angles)])),
        rk.to_device(positions, np.int32),
        rk.to_device(pages * PAGE_SIZE + positions % PAGE_SIZE, np.int32),
        rk.empty((table.size, PAGE_SIZE, stored_width), dtype).fill(0),
    ]


def check_store(name: str, arguments: list[rk.DeviceArray], who: str) -> None:
    """The first, a middle and the last run's pages, against the reference."""
    x, weight, cos_sin, positions, slots, cache = arguments
    for run in {0, len(x) // 2, len(x) - 1}:
        pages, offsets = np.divmod(slots[run].numpy(), PAGE_SIZE)
        used, renumbered = np.unique(pages, return_inverse=True)
        got = np.stack([cache[page].numpy() for page in used])
        expected, sources = np.zeros_like(got), (x[run], weight, cos_sin, positions[run])
        STORES[name][0](*map(np.asarray, sources), renumbered * PAGE_SIZE + offsets, expected, device="cpu")
        one_step = 2**-3 if cache.dtype == np.uint8 else 2**-7
        check(np.allclose(_values(got), _values(expected), one_step, 1e-4), f"{who} {name}")


def _values(pages: Any) -> Any:
    if pages.dtype != np.uint8:
        return pages.astype(np.float32)
    values, scales = np.hsplit(pages.reshape(len(pages), -1), [PAGE_SIZE * 128])
    return values.view("float8_e4m3fn").astype(np.float32).reshape(-1, 128) * scales.view(np.float32).reshape(-1, 1)


def _store(peers: Peers, name: str, tokens: int, floor: float) -> Row:
    """A large case takes turns between two sets of arrays, so that neither stays in L2."""
    large, operation = tokens > 64, STORES[name][0]
    sets = [store_arguments(name, tokens) for _ in range(1 + large)]
    x, _, cos_sin, positions, slots, cache = sets[0]
    operation(*sets[0])
    check_store(name, sets[0], "our")
    ours = device_us(lambda: [operation(*arguments) for arguments in sets], 5 if large else 50) / len(sets)

    times = {}
    if torch := peers.torch:
        cache.fill(0)
        work = _torch_store(torch, *map(torch.from_dlpack, sets[0]))
        work()
        torch.cuda.synchronize()
        check_store(name, sets[0], "torch's")
        times["torch"] = torch_us(torch, work, *((1, 3) if large else ()))
    if not large:
        return Row(name, f"{tokens} tokens", ours, "us", 2.5, floor, times)
    keys = x.nbytes + tokens * cache[0, 0].nbytes
    moved = keys + positions.nbytes + slots.nbytes + len(np.unique(positions)) * cos_sin[0].nbytes  # each byte once
    floor = moved / H100_COPY_BYTES_PER_US
    note = f"{moved / ours / 1e6:.2f} TB/s; {keys / ours / 1e6:.2f} without the indices and cos_sin"
    return Row(name, f"{tokens:,} tokens", ours, "us", floor / 0.8, floor, times, note)


def _torch_store(torch: Any, x: Any, weight: Any, cos_sin: Any, positions: Any, slots: Any, cache: Any) -> Any:
    x, positions, slots = x.flatten(0, 1), positions.flatten().long(), slots.flatten().long()
    weight, pages, offsets = weight.float(), slots // PAGE_SIZE, slots % PAGE_SIZE
    signs = (-1.0) ** np.bitwise_count(np.arange(128)[:, None] & np.arange(128))
    hadamard = torch.from_numpy(signs / 128**0.5).float().cuda()

    def rotate(rows: Any) -> Any:
        cos, sin = cos_sin[positions].chunk(2, 1)
        even, odd = rows[:, 0::2], rows[:, 1::2]
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], 2).flatten(1)

    def work() -> None:
        normed = torch.nn.functional.rms_norm(x[:, : len(weight)].float(), weight.shape, weight, 1e-6)
        if x.shape[1] == 576:
            cache[pages, offsets] = torch.cat([normed, rotate(x[:, 512:].float())], 1).bfloat16()
            return
        keys = torch.cat([normed[:, :64], rotate(normed[:, 64:])], 1) @ hadamard
        if cache.dtype != torch.uint8:
            cache[pages, offsets] = keys.bfloat16()
            return
        scale = keys.abs().amax(1).clamp_min(1e-4) / 448
        values, scales = cache.flatten(1).split(PAGE_SIZE * 128, 1)
        values.unflatten(1, (-1, 128))[pages, offsets] = (
            (keys / scale[:, None]).to(torch.float8_e4m3fn).view(torch.uint8)
        )
        scales.view(torch.float32)[pages, offsets] = scale

    return work


def _store_kv(stored: str, tokens: int, floor: float) -> Row:
    """Qwen3-8B's 8 heads of 128. The large case moves ten times what L2 holds."""
    pages = np.random.default_rng(tokens).permutation(tokens // PAGE_SIZE)
    slots = rk.to_device(pages[:, None] * PAGE_SIZE + np.arange(PAGE_SIZE), np.int32)
    rows = random_bf16((2, *slots.shape, 8, 128))
    caches = rk.empty(rows.shape, stored)
    work = partial(rk.store_kv, rows[0], rows[1], slots, caches[0], caches[1])
    work()
    name = "store_kv" if stored == "bfloat16" else "store_kv, fp8"
    check(
        all(np.array_equal(caches[i, pages[-1]], rows[i, -1].numpy().astype("f").astype(stored)) for i in (0, 1)), name
    )
    floor = max(floor, (rows.nbytes + caches.nbytes) / H100_COPY_BYTES_PER_US)
    return Row(name, f"{tokens:,} tokens", device_us(work, 10), "us", None, floor)


def compact_arguments(batch: int) -> tuple[rk.DeviceArray, list[Any]]:
    """The layers' caches, and on the host the counts, paths, table and lengths. All of a path but its root moves.

    A request's table goes round its three pages again and again, so that its length can keep growing.
    """
    rng = np.random.default_rng(batch)
    path = np.full((batch, 16), -1)
    path[:, : MOVED + 1] = [[0, *np.sort(2 + rng.choice(63, MOVED, replace=False))] for _ in range(batch)]
    table = np.tile(rng.permutation(3 * batch).reshape(batch, 3), 128)
    arrays = [np.full(batch, MOVED + 1), path, table, rng.integers(0, 4096, batch)]
    return random_bf16((LAYERS, 3 * batch, PAGE_SIZE, 576)), [array.astype(np.int32) for array in arrays]


def _compact(peers: Peers, batch: int, target: float, floor: float) -> Iterator[Row]:
    layers, arrays = compact_arguments(batch)
    counts, path, table, lengths = map(rk.to_device, arrays)
    compact = partial(rk.compact_kv, list(layers), rk.Accepted(counts, path, None, None), table, lengths)

    def checked(work: Callable[[], Any], who: str) -> Any:
        expected = [layers[layer].numpy() for layer in (0, -1)]
        rk.compact_kv(expected, rk.Accepted(arrays[0], arrays[1], None, None), *arrays[2:], device="cpu")
        result = work()
        check(all(layers[i].numpy().tobytes() == expected[i].tobytes() for i in (0, -1)), f"{who} compaction")
        return result

    out = checked(compact, "our")
    check(np.array_equal(out, arrays[3] + arrays[0]), "the new length")
    ours, times = device_us(lambda: compact(out=out)), {}

    if torch := peers.torch:
        layers.copy_from(random_bf16(layers.shape))
        flat = [torch.from_dlpack(layer).flatten(0, 1) for layer in layers]
        tokens = arrays[3][:, None] + np.stack(
            np.broadcast_arrays(arrays[1][:, 1 : MOVED + 1], np.arange(1, MOVED + 1))
        )
        slots = np.take_along_axis(arrays[2][None], tokens // PAGE_SIZE, 2) * PAGE_SIZE + tokens % PAGE_SIZE
        sources, targets = torch.from_numpy(slots).flatten(1).cuda()

        def move() -> None:
            for layer in flat:
                layer.index_copy_(0, targets, layer.index_select(0, sources))

        checked(lambda: (move(), torch.cuda.synchronize()), "torch's")  # type: ignore[func-returns-value]
        times["torch"] = torch_us(torch, move, 2)
    case = f"batch {batch}, {LAYERS} layers, {MOVED} tokens"
    yield Row("compact_kv", case, ours, "us", target, floor, times)
    in_place = device_us(lambda: compact(out=lengths), 25)
    check(lengths.numpy().max() + 65 < table.shape[1] * PAGE_SIZE, "the table's length")
    note = "two launches, and new rows each call"
    yield Row("compact_kv, out=prefix_lens", case, in_place, "us", None, 2 * floor, note=note)
