"""What the assembler makes of the Hopper kernels, which the emulator can't see."""

import collections
import re

import pytest

from rtkernels.debug.sass import disassemble
from rtkernels.ops.attention.config import FP8, GROUPED_KERNELS, LATENT_KERNELS

KERNELS = {key: kernels for key, kernels in (GROUPED_KERNELS | LATENT_KERNELS).items() if key[2] != 96}


@pytest.mark.parametrize("key", KERNELS, ids=str)
def test_tiles_come_by_tma_and_wgmmas_go_in_batches(key):
    variant, config = KERNELS[key].hopper, KERNELS[key].hopper_config
    binary = variant.kernel._program.binary("sm_90a")
    code = disassemble(binary.cubin).code
    count = collections.Counter(one.name for one in code)
    assert bool(count["UTMALDG"]) == (config.cache_dtype != FP8)
    waits = sum(one.opcode.startswith("WARPGROUP.DEPBAR") for one in code)
    assert 0 < 4 * waits < count["HGMMA"]  # the assembler may fall back to a wait after each
    # The roles share out all that a block can start with, and would wait for ever if it started with less.
    assert count["USETMAXREG"] and binary.resources.registers == 65536 // variant.threads // 8 * 8


@pytest.mark.parametrize("key", KERNELS, ids=str)
def test_descriptors_are_legal_and_stay_in_uniform_registers(key):
    code = disassemble(KERNELS[key].hopper.kernel._program.binary("sm_90a").cubin).code
    # A cp.async with an L2 policy and a uniform base gets an odd descriptor register, and faults as illegal.
    descriptors = {int(re.search(r"desc\[UR(\d+)", one.operands)[1]) for one in code if one.name == "LDGSTS"}
    assert descriptors and all(register % 2 == 0 for register in descriptors)

    # In a loop that it takes for divergent, it moves each wgmma's descriptor out of ordinary registers.
    in_batch, moves = False, 0
    for one in code:
        in_batch = one.opcode == "WARPGROUP.ARRIVE" or (in_batch and "gsb0" not in one.operands)
        moves += in_batch and one.name == "R2UR"
    assert moves < sum(one.name == "HGMMA" for one in code) / 2
