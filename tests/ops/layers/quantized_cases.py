"""Random quantised weights, with what they stand for in float64."""

import numpy as np

import rtkernels as rk

FORMATS = {
    "int4 by 32": {"block": (1, 32)},
    "int4 by 128, zero points": {"block": (1, 128), "zero_points": True},
    "int4 by channel": {"block": (1, 1 << 20)},
    "fp8 by block": {"block": (128, 128), "fp8": True, "scale_type": "float32"},
    "fp8 by channel": {"block": (1, 1 << 20), "fp8": True},
    "fp8 by tensor": {"block": (1 << 20, 1 << 20), "fp8": True, "scale_type": "float32"},
    "fp8 by 64": {"block": (1, 64), "fp8": True},
}


def packed(numbers):
    words = numbers.reshape(*numbers.shape[:-1], -1, 8).astype(np.uint32) << np.arange(0, 32, 4, dtype=np.uint32)
    return words.sum(-1, dtype=np.uint32).view(np.int32)


def quantized(rng, shape, dtype, block, fp8=False, zero_points=False, scale_type=None):
    (*outer, rows, depth), zeros = shape, None
    blocks = (*outer, -(-rows // block[0]), -(-depth // block[1]))
    scales = (rng.uniform(0.5, 2, blocks) / (100 if fp8 else 4)).astype(scale_type or dtype)

    def spread(per_block):
        return per_block.astype(float)[..., np.arange(rows) // block[0], :][..., np.arange(depth) // block[1]]

    if fp8:
        values = (rng.standard_normal(shape) * 100).clip(-448, 448).astype("float8_e4m3fn")
        return rk.Quantized(values, scales), values.astype(float) * spread(scales)
    numbers, points = rng.integers(0, 16, shape), rng.integers(0, 16, blocks) if zero_points else np.full(blocks, 8)
    if zero_points:
        zeros = np.ascontiguousarray(packed(points.swapaxes(-1, -2)).swapaxes(-1, -2))
    return rk.Quantized(packed(numbers), scales, zeros), (numbers - spread(points)) * spread(scales)


def rounded(exact, dtype):
    return exact.astype(np.float32).astype(dtype)


def on_device(weight):
    return rk.Quantized(*(None if one is None else rk.to_device(one) for one in vars(weight).values()))
