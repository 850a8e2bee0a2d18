"""Lets SGLang's Engine run without its large compiled packages. Each of its processes imports this as it starts.

Any name can be imported from those packages. Calling one that stand_in_kernels.py doesn't define raises.
"""

import importlib.abc
import importlib.machinery
import sys


class Name(type):
    """A class, so that it can be subclassed and stand in annotations."""

    def __getattr__(cls, attribute):
        if attribute.startswith("__"):
            raise AttributeError(attribute)
        return Name(f"{cls.__name__}.{attribute}", (), {})

    def __get_pydantic_core_schema__(cls, *_):
        return {"type": "any"}

    def __call__(cls, *args, **kwargs):
        if cls.__name__.startswith("xgrammar."):  # SGLang builds some of its objects on import
            return object()
        import stand_in_kernels

        function = getattr(stand_in_kernels, cls.__name__.rpartition(".")[2], None)
        if function is None:
            raise NotImplementedError(f"{cls.__name__} has no stand-in")
        return function(*args, **kwargs)


class Absent(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, *packages):
        self.prefixes = tuple(f"{package}." for package in packages)

    def find_spec(self, name, path=None, target=None):
        only_asking = sys._getframe(2).f_code.co_name == "find_spec"  # as transformers does, and should hear no
        if f"{name}.".startswith(self.prefixes) and not (only_asking and name == "torchvision"):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module):
        module.__getattr__ = lambda attribute: Name.__getattr__(Name(module.__name__, (), {}), attribute)


sys.meta_path.append(Absent("sgl_kernel", "xgrammar", "torchvision"))  # last, so that real ones come first
sys.meta_path.insert(
    0,
    Absent(
        "sglang.kernels.ops.gemm.cutedsl_dual_gemm",  # needs the CuTe DSL
        "sglang.kernels.ops.speculative.verify_sampling",  # needs FlashInfer's headers
        "sglang.srt.multimodal.exact_gpu_image_preprocess",  # needs torchvision
    ),
)
