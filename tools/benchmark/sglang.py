"""SGLang's Engine: our backend and RECYCLE beside its own choices. Skipped without SGLang."""

import argparse
import contextlib
import importlib.util
import json
import os
import random
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from tools.benchmark.measure import ROOT, Row
from tools.benchmark.sglang_engine import LONGEST, MARK

LENGTH = LONGEST + 1024
_SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads")
TARGETS = {
    "Qwen3-8B": ("qwen3", (4096, 12288, 36, 32, 8), {"vocab_size": 151936, "head_dim": 128}),
    # An eighth of its heads, dense width and vocabulary.
    "Kimi K2, 4 layers of one rank": (
        "deepseek_v2",
        (7168, 2304, 4, 8, 8),
        {"vocab_size": 20480, "q_lora_rank": 1536, "first_k_dense_replace": 4, "moe_layer_freq": 1},
    ),
}
DRAFTER = (1024, 4096, 1, 8, 8)
_CLASSES = {"qwen3": "Qwen3ForCausalLM", "deepseek_v2": "DeepseekV2ForCausalLM"}
_LOOPBACK = {
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
}
ARGUMENTS = {
    "host": "127.0.0.1",
    "dtype": "bfloat16",
    "skip_tokenizer_init": True,
    "sampling_backend": "pytorch",
    "grammar_backend": "none",
    "mem_fraction_static": 0.95,
    "max_total_tokens": LENGTH + 4096,
    "chunked_prefill_size": 4096,
    "max_running_requests": 8,
    "cuda_graph_bs_decode": [1, 8],
    "cuda_graph_backend_prefill": "disabled",
    "speculative_num_draft_tokens": 32,
}
OURS, TRITON = {"attention_backend": "rtkernels"}, {"attention_backend": "triton"}
NO_DRAFTER = [{"speculative_algorithm": one} for one in ("RECYCLE", "NGRAM")]
STANDALONE = {"speculative_algorithm": "STANDALONE", "speculative_num_steps": 5, "speculative_eagle_topk": 8}


def rows(args: argparse.Namespace) -> Iterator[Row]:
    if not importlib.util.find_spec("sglang"):
        return
    with tempfile.TemporaryDirectory() as folder:
        for rivals in contests(args, Path(folder)):
            with contextlib.ExitStack() as stack:
                engines = [stack.enter_context(start(one)) for one in rivals.jobs[: 2 - args.no_peers]]
                yield from rivals.rows(engines)


class Contest(NamedTuple):
    group: str
    peer: str
    jobs: list[dict[str, Any]]
    """Ours and the peer's, for sglang_engine.py."""

    def rows(self, engines: list[subprocess.Popen[str]]) -> Iterator[Row]:
        for engine in engines:  # they start side by side, and are timed in turn
            reply(engine)
        ours, *theirs = (reply(engine, "go\n") for engine in engines)
        for case, value in ours.items():
            beside, unit = {self.peer: theirs[0][case]} if theirs else {}, "" if "prompts" in self.jobs[0] else "ms"
            yield Row(f"SGLang, {self.group}", case, value, unit, beside.get(self.peer) if unit else None, peers=beside)


def contests(args: argparse.Namespace, folder: Path) -> Iterator[Contest]:
    for name, (kind, sizes, more) in TARGETS.items():
        target = {"model_path": _save_config(folder / kind, kind, sizes, **more), "load_format": "dummy"}
        drafter = _save_config(folder / f"for {kind}", "qwen3", DRAFTER, vocab_size=more["vocab_size"])
        drafted = target | STANDALONE | {"speculative_draft_model_path": drafter}
        yield Contest(f"STANDALONE, {name}", "its default", [{"engine": drafted | OURS}, {"engine": drafted}])
        if kind == "qwen3":
            yield Contest(f"RECYCLE, {name}", "NGRAM", [{"engine": target | one} for one in NO_DRAFTER])
    if args.prompts:
        import transformers

        from rtkernels.cli import loading
        from rtkernels.cli.prompt_files import read_prompts

        tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
        prompts = [loading.encode(tokenizer, one, "cpu")[0].tolist() for one in read_prompts(args.prompts)[::10]]
        real = {"model_path": args.model, "prefill_attention_backend": "triton"}  # no backend changes the steps
        jobs = [{"engine": real | one, "prompts": prompts} for one in (NO_DRAFTER[0], NO_DRAFTER[1] | TRITON)]
        yield Contest(f"RECYCLE, {Path(args.model).name}", "NGRAM", jobs)


def start(job: dict[str, Any]) -> subprocess.Popen[str]:
    job = job | {"engine": ARGUMENTS | job["engine"] | {"port": free_port(), "nccl_port": free_port()}}
    command = [sys.executable, "-m", "tools.benchmark.sglang_engine"]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    engine = subprocess.Popen(command, cwd=ROOT, env=os.environ | _LOOPBACK, text=True, start_new_session=True, **pipes)
    print(json.dumps(job), file=engine.stdin, flush=True)
    return engine


def _save_config(folder: Path, kind: str, sizes: tuple[int, ...], **more: Any) -> str:
    import transformers

    more |= dict(zip(_SIZES, sizes, strict=True), architectures=[_CLASSES[kind]], max_position_embeddings=LENGTH)
    transformers.AutoConfig.for_model(kind, **more).save_pretrained(folder)
    return str(folder)


def free_port() -> int:
    """Below those that the system deals out, or a connection could take it before the Engine has started."""
    while True:
        port = random.SystemRandom().randrange(20000, 32000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port


def reply(engine: subprocess.Popen[str], line: str = "") -> Any:
    assert engine.stdin and engine.stdout
    print(line, end="", file=engine.stdin, flush=True)
    for said in engine.stdout:
        if said.startswith(MARK):
            return json.loads(said.removeprefix(MARK))
    raise SystemExit("an Engine stopped before it answered")
