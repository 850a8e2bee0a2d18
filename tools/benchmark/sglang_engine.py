"""One SGLang Engine, which reads its job, warms up, says so, and measures when another line arrives."""

import json
import random
import statistics
import time
from typing import Any

CONTEXTS, FEW, MANY = (1024, 32768), 8, 48
ROUNDS = {1024: 9, 32768: 3}  # short steps are bound by the host, whose times scatter more
MARK = "benchmark: "
"""Starts our lines, among SGLang's."""


def _call(engine: Any, context: int, new_tokens: int) -> tuple[float, int]:
    """Its seconds and steps. After the first, the prompt is in SGLang's prefix cache."""
    prompt, began = random.Random(context).choices(range(1000), k=context), time.perf_counter()
    temperature = 0 if engine.server_args.speculative_draft_model_path else 1  # or a repeat would be copied whole
    settings = {"temperature": temperature, "max_new_tokens": new_tokens, "ignore_eos": True}
    steps = engine.generate(input_ids=prompt, sampling_params=settings)["meta_info"].get("spec_verify_ct", 0)
    return time.perf_counter() - began, steps


def _step_ms(engine: Any, context: int) -> float:
    (short, few), (long, many) = _call(engine, context, FEW), _call(engine, context, MANY)
    return 1e3 * (long - short) / (many - few)


def _times(engine: Any) -> dict[str, float]:
    times = {
        f"a step at {context}": statistics.median(_step_ms(engine, context) for _ in range(ROUNDS[context]))
        for context in CONTEXTS
    }
    engine.flush_cache()
    return times | {f"first token at {CONTEXTS[-1]}": 1e3 * _call(engine, CONTEXTS[-1], 1)[0]}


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
        for context in () if results else 2 * CONTEXTS:
            _call(engine, context, FEW)
        print(f"\n{MARK}null", flush=True)
        input()
        print(f"\n{MARK}{json.dumps(results or _times(engine))}", flush=True)
    finally:
        engine.shutdown()


if __name__ == "__main__":
    main()
