"""The entry point. Every SGLang process runs it, so it registers names, and imports the rest once one is chosen."""

from typing import Any

import sglang

BACKEND, ALGORITHM = "rtkernels", "DDTREE"
TESTED_VERSIONS = ("1.0.1",)

_failures: list[Exception] = []


def register() -> None:
    """SGLang would only log an exception, so one is kept for whoever chooses us."""
    for step in (_register_backend, _register_arguments, _register_algorithm):
        try:
            step()
        except Exception as error:
            _failures.append(error)


def require_support() -> None:
    choices = f"--attention-backend {BACKEND} and --speculative-algorithm {ALGORITHM}"
    if sglang.__version__ not in TESTED_VERSIONS:
        raise RuntimeError(f"{choices} need SGLang {' or '.join(TESTED_VERSIONS)}, and this is {sglang.__version__}")
    for error in _failures:
        raise RuntimeError(f"{choices} need a hook that this SGLang lacks: {error!r}") from error


def _register_backend() -> None:
    from sglang.srt.layers.attention.attention_registry import register_attention_backend
    from sglang.srt.server_args import add_attention_backend_choices

    def make_backend(runner: Any) -> Any:
        require_support()
        from rtkernels.sglang.backend import backend_for

        return backend_for(runner)

    add_attention_backend_choices([BACKEND])
    register_attention_backend(BACKEND)(make_backend)


def _register_arguments() -> None:
    from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

    from rtkernels.sglang import arguments

    register_resolution_hook("validate_removed_options")(arguments.before_the_first_step)
    register_resolution_hook("validate_training_free_loop")(arguments.after_the_last_step)


def _register_algorithm() -> None:
    from sglang.srt.speculative.spec_info import SpeculativeAlgorithm

    from rtkernels.sglang.algorithm import DDTree

    def worker_class(server_args: Any) -> type:
        from rtkernels.sglang.worker import DDTreeWorker

        return DDTreeWorker

    SpeculativeAlgorithm.register(ALGORITHM, supports_overlap=True, spec_class=DDTree)(worker_class)
