"""Inputs and checks that several test files share."""

import dataclasses
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import rtkernels as rk
from rtkernels.runtime.array import array_at
from rtkernels.runtime.layout import layout_of
from rtkernels.runtime.stream import as_stream
from tests.emulator.driver import Driver

ROOT = Path(__file__).parent.parent
KERNELS = ROOT / "tests" / "kernels"
DRAFTS_FILE = ROOT / "examples" / "drafts.npz"
DRAFTS = dict(np.load(DRAFTS_FILE))


def random_draft(rng, shape, scale=3.0, grid=None):
    """Sorted log-probs and token ids. Logits are rounded to multiples of `grid`, which makes ties."""
    logits = rng.standard_normal((*shape[:-1], 2 * shape[-1] + 3)) * scale
    if grid:
        logits = np.round(logits / grid) * grid
    log_probs = -np.sort(np.logaddexp.reduce(logits, -1, keepdims=True) - logits)[..., : shape[-1]]
    return log_probs.astype(np.float32), rng.integers(0, 50000, shape, np.int32)


def assert_same(actual, expected):
    """Two Trees or Accepteds, wherever they lie, have the same bits."""
    actual, expected = actual.numpy(), expected.numpy()
    for field in dataclasses.fields(expected):
        got, wanted = (np.asarray(getattr(result, field.name)) for result in (actual, expected))
        assert got.shape == wanted.shape and got.itemsize == wanted.itemsize, field.name
        np.testing.assert_array_equal(got.view(wanted.dtype), wanted, field.name)
        assert got.tobytes() == wanted.tobytes(), field.name


def poisoned(result):
    for field in dataclasses.fields(result):
        if isinstance(array := getattr(result, field.name), rk.DeviceArray):
            array.view(np.int32).fill(0x7BADBEEF)
    return result


def permuted(array, *axes):
    """A view of a DeviceArray, as a framework's permute would give."""
    shape, strides = (tuple(numbers[axis] for axis in axes) for numbers in (array.shape, array._layout.strides))
    return array_at(array._buffer, array.ptr, layout_of(shape, strides, array.dtype, array._layout.ordinal))


def python(*args, cwd=ROOT, **env):
    """Run a fresh interpreter that sees this checkout."""
    path = os.pathsep.join([str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {**os.environ, "PYTHONPATH": path, **{name: str(value) for name, value in env.items()}}
    return subprocess.run(
        [sys.executable, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True, timeout=300
    )


LATE_COPY = rk.Kernel(KERNELS / "timing.cuh", "late_copy")


def late_copy(source, target, stream=None, ms=30):
    """target = source, after `ms`. A PDL launch that follows may start at once."""
    LATE_COPY.launch(1, 1024, source, target, rk.DeviceArray(target).nbytes, int(ms * 1000), stream=stream)


def stall(stream, ms=50):
    """Hold up a stream of any kind for `ms`, on the GPU or the emulator."""
    if driver := Driver.installed:
        with driver.lock:
            driver.stall(as_stream(stream, None).handle, ms / 1000)
    else:
        LATE_COPY.launch(1, 1, None, None, 0, int(ms * 1000), stream=stream)


def torch_capture(torch, graph):
    """In torch's default mode, unless JAX is loaded: its polling thread would spoil the capture."""
    return torch.cuda.graph(graph, capture_error_mode="thread_local" if "jax" in sys.modules else "global")
