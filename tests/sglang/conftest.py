"""These tests need SGLang, which `.ci/run` installs in an environment of its own."""

import importlib.util

collect_ignore_glob = [] if importlib.util.find_spec("sglang") else ["*.py"]
