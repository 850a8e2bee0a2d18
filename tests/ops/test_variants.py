import collections
import json

import pytest

from rtkernels.cli import main
from rtkernels.debug.sass import disassemble
from rtkernels.dispatch.registry import ARCHITECTURES, variants_for
from rtkernels.jit import cache
from tests.support import python


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_variant_compiles_without_spills(arch, capsys):
    assert main(["warmup", "--arch", arch, "--json"]) == 0
    assert len(json.loads(capsys.readouterr().out)["entries"]) == len(variants_for(arch))
    for variant in variants_for(arch):
        binary = cache.find(variant.kernel._program.key(arch))
        assert binary.resources.spill_bytes == binary.resources.stack_bytes == 0, variant.entry
        assert binary.pdl_wait == (arch not in ("sm_80", "sm_86", "sm_89")), variant.entry
        assert variant.only_arch or variant.shared_bytes + binary.resources.static_shared_bytes <= 99 << 10


@pytest.mark.parametrize(
    "variant", [v for v in variants_for("sm_90a") if v.file.startswith("attention/sm90")], ids=lambda v: v.entry
)
def test_hopper_attention_uses_tma_and_batches_of_wgmmas(variant):
    binary = variant.kernel._program.binary("sm_90a")
    code = disassemble(binary.cubin).code
    count = collections.Counter(instruction.name for instruction in code)
    waits = sum(instruction.opcode.startswith("WARPGROUP.DEPBAR") for instruction in code)
    assert count["UTMALDG"] and 0 < 4 * waits < count["HGMMA"]  # the assembler may fall back to a wait after each
    # The roles share out all that a block can start with, and would wait for ever if it started with less.
    assert count["USETMAXREG"] and binary.resources.registers == 65536 // variant.threads // 8 * 8


@pytest.mark.gpu
def test_after_warmup_no_call_compiles(tmp_path):
    calls = """
import numpy as np, rtkernels as rk
for budget in (0, 31, 32, 129, 287, 288, 512, 513, 2048):
    tree = rk.build_tree(np.zeros((2, 3)), np.zeros((2, 3), int), budget, device="cuda")
    rk.accept_tree(rk.tree_from_parents(tree.tokens, tree.parents, sizes=tree.sizes), tree.tokens)
for dtype in ('bfloat16', 'float16', 'float32'):
    logits = np.ones((2, 3, 5000), dtype)
    rk.build_tree_from_logits(logits, 2048), rk.topk_log_probs(logits, 1), rk.debug.inspect(logits)
    rk.sample_tokens(logits), rk.sample_tokens(logits, temperature=1, seeds=0)
"""
    assert python("-m", "rtkernels.warmup", "--cache-dir", tmp_path / "built").returncode == 0
    settings = {"RTKERNELS_NO_COMPILE": 1, "RTKERNELS_CACHE_DIR": tmp_path / "empty"}
    assert python("-c", calls, RTKERNELS_PREBUILT_DIRS=tmp_path / "built", **settings).stderr == ""
