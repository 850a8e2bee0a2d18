"""What the tests' Engines call of the packages that sitecustomize.py stands in for, by each function's last name."""

import ctypes
import pkgutil

import torch


def _sglangs(name):
    return lambda *args, **kwargs: pkgutil.resolve_name(f"sglang.{name}")(*args, **kwargs)


def _no(*args, **kwargs):
    return False


can_use_dual_gemm = _no


def tree_speculative_sampling_target_only(**named):
    """SGLang's Triton version doesn't run in the interpreter. There, a draw at each node stands for its argmax."""
    probs = named["target_probs"]
    if probs.is_cuda:
        return _sglangs("kernels.ops.speculative.target_only_sampling:tree_speculative_sampling_target_only_triton")(
            **named
        )
    shared = {name: one for name, one in named.items() if name.startswith(("predicts", "accept", "cand", "retrive"))}
    return verify_tree_greedy_cpu(**shared, target_predict=torch.distributions.Categorical(probs).sample())


# On a GPU. SGLang has versions of its own, which it compiles at run time.

fused_add_rmsnorm = _sglangs("kernels.ops.layernorm.norm:fused_add_rmsnorm")
moe_align_block_size = _sglangs("kernels.ops.moe.moe_align:moe_align_block_size")
moe_sum_reduce = _sglangs("srt.layers.moe.moe_runner.triton_utils.fused_moe:moe_sum_reduce_triton")


def rmsnorm(x, weight, eps=1e-6, out=None):
    out = x.new_empty(x.shape) if out is None else out
    _sglangs("kernels.ops.layernorm.norm:rmsnorm")(x, weight, out, eps)
    return out


def gemma_rmsnorm(x, weight, eps):
    return rmsnorm(x, weight + 1, eps)


def gemma_fused_add_rmsnorm(x, residual, weight, eps):
    fused_add_rmsnorm(x, residual, weight + 1, eps)


def is_arch_support_pdl():
    return torch.cuda.get_device_capability() >= (9, 0)


def weak_ref_tensor(tensor):
    return tensor  # it only saves memory


# On the CPU.

build_tree_kernel_efficient_cpu = _sglangs("kernels.ops.speculative.spec_tree:sgl_build_tree_kernel_triton")


def verify_tree_greedy_cpu(**named):
    named = {name.replace("retrive", "retrieve"): value for name, value in named.items()}
    _sglangs("kernels.ops.speculative.spec_tree:verify_tree_greedy_triton")(**named)


def _spans(rows, starts, ends):
    """Indices of table[row, start:end], for each request in turn."""
    columns = [torch.arange(start, end) for start, end in zip(starts.tolist(), ends.tolist(), strict=True)]
    return rows.repeat_interleave(ends - starts), torch.cat(columns)


def assign_extend_cache_locs_cpu(rows, table, starts, ends, out, _):
    slots = table[_spans(rows, starts, ends)]
    out[: len(slots)] = slots


def assign_draft_cache_locs_contiguous_cpu(rows, table, starts, out, width, branches, steps):
    assign_extend_cache_locs_cpu(rows, table, starts, starts + branches * steps, out, width)


def assign_req_to_token_pool_cpu(rows, table, starts, ends, slots, _):
    where = _spans(rows, starts, ends)
    table[where] = slots[: len(where[0])].to(table.dtype)


def fill_bonus_tokens_cpu(tokens, counts, out, width):
    out.copy_(tokens.view(-1, width)[torch.arange(len(counts)), counts - 1])


def fill_accept_out_cache_loc_cpu(accepted, slots, out):
    chosen = slots[accepted[accepted >= 0]]
    out[: len(chosen)] = chosen


def copy_all_layer_kv_cache_cpu(addresses, row_bytes, targets, sources):
    for address, size in zip(addresses.tolist(), row_bytes.tolist(), strict=True):
        rows = [ctypes.string_at(address + source * size, size) for source in sources.tolist()]
        for target, row in zip(targets.tolist(), rows, strict=True):
            ctypes.memmove(address + target * size, row, size)
