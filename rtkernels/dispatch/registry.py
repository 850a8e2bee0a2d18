"""Every kernel that the library may launch. Warm-up and the compile tests go by this list."""

from rtkernels.dispatch.operation import Variant, operations

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")
"""Those that the tests compile for. Any other from sm_80 on that NVRTC knows is served too."""

_DEBUG_KERNELS = {
    "summarize": ("summarize",),
    "watch_values": ("find_bad_input", "remember_output", "find_bad_output", "check_guards", "close_note"),
    "watch_slots": ("hash_slots", "expect_slots"),
}
DEBUG_VARIANTS = {
    name: Variant(f"debug/{file}.cuh", name, 256) for file, names in _DEBUG_KERNELS.items() for name in names
}


def variants_for(arch: str) -> list[Variant]:
    listed = dict.fromkeys(variant for operation in operations.values() for variant in operation.variants)
    return [variant for variant in (*listed, *DEBUG_VARIANTS.values()) if variant.only_arch in (None, arch)]
