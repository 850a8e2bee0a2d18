"""Every kernel that the library may launch. Warm-up and the compile tests go by this list."""

from collections.abc import Iterable

from rtkernels.dispatch.operation import Variant, operations

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")
"""Those that the tests compile for. Any other from sm_80 on that NVRTC knows is served too."""

_registered: dict[str, tuple[Variant, ...]] = {}


def register(group: str, variants: Iterable[Variant]) -> None:
    """For kernels that belong to no operation. `warmup --only` takes the group's name."""
    _registered[group] = tuple(variants)


def variant_groups() -> dict[str, tuple[Variant, ...]]:
    """Each operation's variants under its name, and then the registered groups."""
    return {name: tuple(operation.variants) for name, operation in operations.items()} | _registered


def variants_for(arch: str) -> list[Variant]:
    listed = dict.fromkeys(variant for group in variant_groups().values() for variant in group)
    return [variant for variant in listed if variant.only_arch in (None, arch)]
