"""Loading the plug-in, and settling SGLang's arguments. No Engine starts."""

import json
import os
import subprocess
import sys

import pytest

from tests.generation import dflash_cases as cases
from tests.generation.models import tiny
from tests.sglang.engines import ARGUMENTS, ENVIRONMENT

SETTLE = """
import json, sys, sglang, torch
{first}
from sglang.srt.plugins import load_plugins
load_plugins()
from sglang.srt.arg_groups.model_override_base import resolved_view
from sglang.srt.server_args import ServerArgs

def settle(arguments):
    try:
        args = ServerArgs(**arguments)
        args.resolve_once()
    except (ValueError, RuntimeError) as error:
        return str(error)
    view, names = resolved_view(args), ("draft_attention_backend", "num_draft_tokens", "dflash_block_size")
    return [view.attention_backend, *(getattr(view, "speculative_" + name) for name in names)]

results = [settle(one) for one in json.loads(sys.argv[1])]
heavy = [name for name in ("rtkernels.torch", "rtkernels.sglang.backend") if name in sys.modules]
print(json.dumps([results, heavy]))
"""


@pytest.fixture(scope="module")
def settle(tmp_path_factory):
    target, drafter = tmp_path_factory.mktemp("target"), tmp_path_factory.mktemp("drafter")
    tiny().config.save_pretrained(target)
    config = json.loads((target / "config.json").read_text()) | {"architectures": ["LlamaForCausalLM"]}
    (target / "config.json").write_text(json.dumps(config))
    (drafter / "config.json").write_text(json.dumps(cases.config_of("dflash", auto_map={})))

    def settle(*choices, first=""):
        paths = {"model_path": str(target), "speculative_draft_model_path": str(drafter)}
        command = [
            sys.executable,
            "-c",
            SETTLE.format(first=first),
            json.dumps([ARGUMENTS | paths | one for one in choices]),
        ]
        done = subprocess.run(command, env=os.environ | ENVIRONMENT, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        results, heavy = json.loads(done.stdout.splitlines()[-1])
        assert not heavy
        return results

    return settle


OURS, THEIRS, DDTREE = (
    {"attention_backend": "rtkernels"},
    {"attention_backend": "triton"},
    {"speculative_algorithm": "ddtree"},
)


def test_defaults_and_refusals(settle):
    backend, alone, sized, *refused = settle(
        OURS,
        DDTREE,
        DDTREE | {"speculative_num_draft_tokens": 4, "speculative_dflash_block_size": 9},
        DDTREE | THEIRS,
        DDTREE | {"speculative_num_draft_tokens": 5000},
        DDTREE | {"speculative_eagle_topk": 4},
        DDTREE | {"speculative_draft_model_path": None},
        OURS | {"json_model_override_args": '{"attention_chunk_size": 64}'},
    )
    assert backend == ["rtkernels", "triton", None, None]
    assert alone == ["rtkernels", "triton", 64, cases.BLOCK] and sized[2:] == [4, 9]
    causes = ["'triton' would verify", "from 2 to 2049", "--speculative-eagle-topk", "needs a DFlash checkpoint"]
    causes += ["chunked attention"]
    assert [cause in message for cause, message in zip(causes, refused, strict=True)] == [True] * 5, refused


@pytest.mark.parametrize(
    ("first", "message"),
    [
        ("sglang.__version__ = '9.9'", "need SGLang 1.0.1, and this is 9.9"),
        ("import sglang.srt.speculative.spec_info as m; del m.SpeculativeAlgorithm.register", "this SGLang lacks"),
    ],
)
def test_another_sglang_fails_only_those_who_choose_us(settle, first, message):
    ours, ddtree, theirs = settle(OURS, DDTREE, THEIRS, first=first)
    assert message in ours and message in ddtree and theirs[:2] == ["triton", None]


def test_not_choosing_us_starts_no_cuda(settle):
    forbid = "from cuda.bindings import driver; driver.cuInit = lambda _: sys.exit('CUDA was started')"
    assert settle(THEIRS, first=forbid)[0][0] == "triton"
