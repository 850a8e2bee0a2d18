"""What the assembler makes of the Hopper kernels, which the emulator can't see."""

import collections
import re

import pytest

from rtkernels.debug.nvidia.lint import _successors
from rtkernels.debug.nvidia.sass import disassemble
from rtkernels.ops.attention.config import FP8, GROUPED_KERNELS, LATENT_KERNELS
from rtkernels.ops.attention.select_tokens import HOPPER_SCORES

KERNELS = {key: one for key, one in (GROUPED_KERNELS | LATENT_KERNELS).items() if one.hopper and key[2] != 96}
WITH_WGMMAS = {
    f"{name} {key}": getattr(kernels, name)
    for key, kernels in KERNELS.items()
    for name in ("hopper", "exact_hopper", "short")
    if getattr(kernels, name)
} | {f"index scores {dtype}": variant for dtype, variant in HOPPER_SCORES.items()}


@pytest.mark.parametrize("name", ["hopper", "exact_hopper"])
@pytest.mark.parametrize("key", KERNELS, ids=str)
def test_tiles_come_by_tma_and_wgmmas_go_in_batches(key, name):
    variant, config = getattr(KERNELS[key], name), KERNELS[key].hopper_config
    binary = variant.kernel._program.binary("sm_90a")
    code = disassemble(binary.cubin).code
    count = collections.Counter(one.name for one in code)
    assert bool(count["UTMALDG"]) == (config.cache_dtype != FP8)
    waits = sum(one.opcode.startswith("WARPGROUP.DEPBAR") for one in code)
    assert 0 < 4 * waits < count["HGMMA"]  # the assembler may fall back to a wait after each
    # The roles share out all that a block can start with, and would wait for ever if it started with less.
    assert count["USETMAXREG"] and binary.resources.registers == 65536 // variant.threads // 8 * 8


@pytest.mark.parametrize("name", ["hopper", "exact_hopper"])
@pytest.mark.parametrize("key", KERNELS, ids=str)
def test_descriptors_are_legal_and_stay_in_uniform_registers(key, name):
    code = disassemble(getattr(KERNELS[key], name).kernel._program.binary("sm_90a").cubin).code
    # A cp.async with an L2 policy and a uniform base gets an odd descriptor register, and faults as illegal.
    descriptors = {int(re.search(r"desc\[UR(\d+)", one.operands)[1]) for one in code if one.name == "LDGSTS"}
    assert descriptors and all(register % 2 == 0 for register in descriptors)

    # In a loop that it takes for divergent, it moves each wgmma's descriptor out of ordinary registers.
    in_batch, moves = False, 0
    for one in code:
        in_batch = one.opcode == "WARPGROUP.ARRIVE" or (in_batch and "gsb0" not in one.operands)
        moves += in_batch and one.name == "R2UR"
    assert moves < sum(one.name == "HGMMA" for one in code) / 2


def written(instruction):
    """The registers that it writes. One that writes several may be said to write just the first."""
    found = re.match(r"(?:!?P\w, )?R(\d+),", instruction.operands)
    if not found or instruction.name in ("WARPSYNC", "NANOSLEEP", "BAR"):
        return range(0)
    count = 4 if re.search(r"\.128|^LDSM.*\.4$", instruction.opcode) else 1
    return range(int(found[1]), int(found[1]) + count)


@pytest.mark.parametrize("name", WITH_WGMMAS)
def test_operands_in_registers_last_from_tile_to_tile(name):
    """NVRTC 13.0 can reuse the registers of queries that the next tile still needs. .ci/run tests that version too."""
    listing = disassemble(WITH_WGMMAS[name].kernel._program.binary("sm_90a").cubin)
    (kernel,), code, before = listing.kernels, listing.code, collections.defaultdict(list)
    for at in range(len(code)):
        for after, _ in _successors(listing, kernel, at, ()):
            before[after].append(at)
    writes = [written(one) for one in code]
    made_anew = {"F2FP", "MOV", "IMAD", *["LDG"] * name.startswith("index")}  # whose operands are keys, as loaded

    def last_writers(at, register):
        pending, seen = [at], set()
        while pending:
            for earlier in set(before[pending.pop()]) - seen:
                seen.add(earlier)
                if register in writes[earlier]:
                    yield code[earlier].name
                else:
                    pending.append(earlier)

    for at, one in enumerate(code):
        if one.name in ("HGMMA", "QGMMA") and (a := re.match(r"R\d+, R(\d+)", one.operands)):
            for register in range(int(a[1]), int(a[1]) + 4):
                writers = set(last_writers(at, register))
                is_query, is_weight = writers == {"LDSM"}, writers and writers <= made_anew
                assert is_query or is_weight, f"R{register} of {one.opcode} {one.operands} comes from {writers}"
