"""Every kernel that the library may launch. Warm-up and the compile tests go by this list."""

from rtkernels.dispatch.operation import Variant
from rtkernels.ops.attention import plan_attention, tree_attention, tree_mla_attention
from rtkernels.ops.formats import masks, sglang
from rtkernels.ops.kv import compact_kv, store_index_k, store_kv, store_mla_kv, tree_slots
from rtkernels.ops.logits import sample_tokens, topk_log_probs
from rtkernels.ops.tree import accept_tree, build_tree, tree_from_parents

ARCHITECTURES = ("sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120")
"""Those that the tests compile for. Any other from sm_80 on that NVRTC knows is served too."""

_OPERATIONS = (
    build_tree.OPERATION,
    tree_from_parents.OPERATION,
    accept_tree.OPERATION,
    tree_slots.OPERATION,
    store_mla_kv.OPERATION,
    store_index_k.OPERATION,
    store_kv.OPERATION,
    compact_kv.OPERATION,
    topk_log_probs.OPERATION,
    sample_tokens.OPERATION,
    plan_attention.OPERATION,
    tree_mla_attention.OPERATION,
    tree_attention.OPERATION,
    masks.DENSE,
    sglang.TO_SGLANG,
    sglang.ACCEPTED_TO_SGLANG,
)

_DEBUG_KERNELS = {
    "summarize": ("summarize",),
    "watch_values": ("find_bad_input", "remember_output", "find_bad_output", "check_guards", "close_note"),
    "watch_slots": ("hash_slots", "expect_slots"),
}
DEBUG_VARIANTS = {
    name: Variant(f"debug/{file}.cuh", name, 256) for file, names in _DEBUG_KERNELS.items() for name in names
}


def variants_for(arch: str) -> list[Variant]:
    listed = dict.fromkeys(variant for operation in _OPERATIONS for variant in operation.variants)
    return [variant for variant in (*listed, *DEBUG_VARIANTS.values()) if variant.only_arch in (None, arch)]
