"""One SGLang Engine, which reads its job, warms up, says so, and measures when another line arrives."""

import json
import random
import statistics
import time
from typing import Any

LONGEST, FEW, MANY = 32768, 8, 48
ROUNDS = {(1, 1024): 9, (8, 4096): 3, (1, LONGEST): 3}
"""By batch and context. Short steps are bound by the host, whose times scatter more."""
MARK = "benchmark: "
"""Starts our lines, among SGLang's."""


def _call(engine: Any, batch: int, context: int, new_tokens: int) -> tuple[float, int]:
    """Its seconds and steps. After the first, the prompts are in SGLang's prefix cache."""
    prompts = [random.Random(context + row).choices(range(1000), k=context) for row in range(batch)]
    temperature = 0 if engine.server_args.speculative_draft_model_path else 1  # or a repeat would be copied whole
    settings, began = (
        {"temperature": temperature, "max_new_tokens": new_tokens, "ignore_eos": True},
        time.perf_counter(),
    )
    answers = engine.generate(input_ids=prompts, sampling_params=settings)
    return time.perf_counter() - began, max(one["meta_info"].get("spec_verify_ct", 0) for one in answers)


def _step_ms(engine: Any, batch: int, context: int) -> float:
    (short, few), (long, many) = (_call(engine, batch, context, count) for count in (FEW, MANY))
    return 1e3 * (long - short) / (many - few)


def _times(engine: Any) -> dict[str, float]:
    times = {}
    for (batch, context), rounds in ROUNDS.items():
        engine.flush_cache()
        first_token, _ = _call(engine, batch, context, 1)
        steps = [_step_ms(engine, batch, context) for _ in range(rounds)]
        times[f"a step of {batch} after {context:,} tokens"] = statistics.median(steps)
    return times | {f"first token after {LONGEST:,}": 1e3 * first_token}


def _tokens_a_step(engine: Any, prompts: list[list[int]]) -> dict[str, float]:
    """Each prompt is answered once, greedily."""
    settings = {"temperature": 0, "max_new_tokens": 256}
    counts = [engine.generate(input_ids=one, sampling_params=settings)["meta_info"] for one in prompts]
    steps = sum(1 + one.get("spec_verify_ct", 0) for one in counts)
    return {"tokens a step": sum(one["completion_tokens"] for one in counts) / steps}


def main() -> None:
    import sglang

    job = json.loads(input())
    engine = sglang.Engine(**job["engine"])
    try:
        results = _tokens_a_step(engine, job["prompts"]) if "prompts" in job else None  # which no other Engine disturbs
        for shape in () if results else ROUNDS:
            for _ in range(2):
                _call(engine, *shape, FEW)
        print(f"\n{MARK}null", flush=True)
        input()
        print(f"\n{MARK}{json.dumps(results or _times(engine))}", flush=True)
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main()
