"""`backend=`, for the operations that have kernels of Hopper's own."""

from typing import Any

from rtkernels.runtime.device import Device

BACKENDS = ("auto", "portable", "hopper")


def check_backend(backend: Any) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; it should be one of {', '.join(map(repr, BACKENDS))}")
    return str(backend)


def takes_hopper(backend: str, device: Device) -> bool:
    if backend == "hopper" and device.arch != "sm_90a":
        raise ValueError(
            f"backend is 'hopper', which needs a Hopper GPU, and {device} is {device.name}; use 'auto' or 'portable'"
        )
    return backend != "portable" and device.arch == "sm_90a"
