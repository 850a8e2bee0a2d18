"""The GPU half of tree speculative decoding. Importing it starts no CUDA and writes no file."""

from rtkernels import debug, formats
from rtkernels.dispatch.workspace import Workspace
from rtkernels.errors import (
    CaptureError,
    CompileError,
    CompileForbiddenError,
    CudaError,
    ForkError,
    NoDeviceError,
    OutOfMemoryError,
    RtkernelsError,
    RtkernelsWarning,
    WaitTimeoutError,
)
from rtkernels.ops.attention.block_attention import block_attention
from rtkernels.ops.attention.merge_attention import merge_attention
from rtkernels.ops.attention.plan_attention import AttentionPlan, plan_attention
from rtkernels.ops.attention.pool_entries import pool_entries
from rtkernels.ops.attention.select_tokens import select_tokens
from rtkernels.ops.attention.tree_attention import tree_attention
from rtkernels.ops.attention.tree_mla_attention import tree_mla_attention
from rtkernels.ops.experts.experts import experts
from rtkernels.ops.experts.route_experts import route_experts
from rtkernels.ops.kv.compact_kv import compact_kv
from rtkernels.ops.kv.store_index_k import store_index_k
from rtkernels.ops.kv.store_kv import store_kv
from rtkernels.ops.kv.store_mla_kv import store_mla_kv
from rtkernels.ops.kv.store_shared_kv import store_shared_kv
from rtkernels.ops.kv.tree_slots import tree_slots
from rtkernels.ops.kv.trim_tree import trim_tree
from rtkernels.ops.layers.add_rms_norm import add_rms_norm
from rtkernels.ops.layers.gate_heads import gate_heads
from rtkernels.ops.layers.gated_activation import gated_activation
from rtkernels.ops.layers.linear import linear
from rtkernels.ops.layers.quantized import Quantized
from rtkernels.ops.layers.quantized_linear import quantized_linear
from rtkernels.ops.layers.rope import rope, rope_store_kv
from rtkernels.ops.logits.penalize_logits import penalize_logits
from rtkernels.ops.logits.sample_tokens import sample_tokens
from rtkernels.ops.logits.token_log_probs import token_log_probs
from rtkernels.ops.logits.topk_log_probs import topk_log_probs
from rtkernels.ops.recurrent.conv import commit_conv, extend_conv, tree_conv
from rtkernels.ops.recurrent.delta_gates import delta_gates
from rtkernels.ops.recurrent.recurrence import commit_recurrence, extend_recurrence, tree_recurrence
from rtkernels.ops.recycle.build_tree_from_table import build_tree_from_table
from rtkernels.ops.recycle.update_table import update_table_from_text, update_table_from_tree
from rtkernels.ops.results import Accepted, Tree
from rtkernels.ops.tree.accept_tree import accept_tree
from rtkernels.ops.tree.append_tokens import append_tokens
from rtkernels.ops.tree.build_tree import build_tree
from rtkernels.ops.tree.build_tree_from_logits import build_tree_from_logits
from rtkernels.ops.tree.build_tree_from_pairs import build_tree_from_pairs
from rtkernels.ops.tree.grow_tree import grow_tree
from rtkernels.ops.tree.tree_from_parents import tree_from_parents
from rtkernels.reference.tree import TreeStatus
from rtkernels.runtime.array import DeviceArray, empty, to_device
from rtkernels.runtime.graph import Graph, capture
from rtkernels.runtime.kernel import Kernel, PreparedLaunch
from rtkernels.runtime.memory import release_memory
from rtkernels.runtime.stream import Event, Stream
from rtkernels.runtime.uncaptured import outside_capture
from rtkernels.settings import debug_checks as _debug_checks
from rtkernels.settings import set_pdl

__version__ = "0.1.0"

__all__ = [
    "Accepted",
    "AttentionPlan",
    "CaptureError",
    "CompileError",
    "CompileForbiddenError",
    "CudaError",
    "DeviceArray",
    "Event",
    "ForkError",
    "Graph",
    "Kernel",
    "NoDeviceError",
    "OutOfMemoryError",
    "PreparedLaunch",
    "Quantized",
    "RtkernelsError",
    "RtkernelsWarning",
    "Stream",
    "Tree",
    "TreeStatus",
    "WaitTimeoutError",
    "Workspace",
    "accept_tree",
    "add_rms_norm",
    "append_tokens",
    "block_attention",
    "build_tree",
    "build_tree_from_logits",
    "build_tree_from_pairs",
    "build_tree_from_table",
    "capture",
    "commit_conv",
    "commit_recurrence",
    "compact_kv",
    "debug",
    "delta_gates",
    "empty",
    "experts",
    "extend_conv",
    "extend_recurrence",
    "formats",
    "gate_heads",
    "gated_activation",
    "grow_tree",
    "linear",
    "merge_attention",
    "outside_capture",
    "penalize_logits",
    "plan_attention",
    "pool_entries",
    "quantized_linear",
    "release_memory",
    "rope",
    "rope_store_kv",
    "route_experts",
    "sample_tokens",
    "select_tokens",
    "set_pdl",
    "store_index_k",
    "store_kv",
    "store_mla_kv",
    "store_shared_kv",
    "to_device",
    "token_log_probs",
    "topk_log_probs",
    "tree_attention",
    "tree_conv",
    "tree_from_parents",
    "tree_mla_attention",
    "tree_recurrence",
    "tree_slots",
    "trim_tree",
    "update_table_from_text",
    "update_table_from_tree",
]

if _debug_checks():
    debug.session.start_from_setting(_debug_checks())
