"""What has been done to a model: hooks and patches that it has now, and any change since we last looked."""

import inspect
import sys
import types
from collections.abc import Iterator
from typing import Any

import transformers
from torch.nn.modules import module as torch_module

_GLOBAL_HOOKS = (torch_module._global_forward_hooks, torch_module._global_forward_pre_hooks)
_LIBRARIES = {
    "torch",
    "transformers",
    "transformers_modules",
    "peft",
    "bitsandbytes",
    "compressed_tensors",
    "torchao",
    "rtkernels",
}
"""Their modules keep all their settings in their own attributes."""
_MERE_WRAPPERS = ("torch._dynamo.", "torch.amp.", "accelerate.utils.")
_IDLE_HOOKS = ("output_capturing_hook", "make_inputs_require_grads", "make_inputs_require_grad")
"""transformers and PEFT leave these, for hidden states and for gradient checkpointing."""
_COME_AND_GO = {
    *("generate", "prepare_inputs_for_generation", "generation_config", "rope_deltas", "_cache", "_compiled_call"),
    *("gradient_checkpointing", "_gradient_checkpointing_func", "_require_grads_hook", "_require_grads_hooks"),
    *("use_cache", "_output_capturing_hooks_installed"),
}
"""Attributes that generating or training sets, and that no pass of ours reads."""
_NOT_IN_FORWARD = ("backward", "state_dict", "_with_kwargs", "_always_called", "_non_persistent")


_ACTIVATIONS = {
    "torch.nn.modules.activation.SiLU": "silu",
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
}


def name_of(kind: type) -> str:
    return f"{kind.__module__}.{kind.__qualname__}"


def activation_of(module: Any) -> Any:
    """Our kernels' name for it, or None."""
    name = name_of(type(module))
    return _ACTIVATIONS[name] if name in _ACTIVATIONS and not alteration(module) else None


def alteration(module: Any) -> str | None:
    """Why calling it may do something other than its class was written to."""
    if any(map(_effective_hooks, (module._forward_hooks, module._forward_pre_hooks, *_GLOBAL_HOOKS))):
        return "has a hook"
    if ("forward" in vars(module) and not is_only_wrapped(module)) or not _has_its_own_forward(type(module)):
        return "has a patched forward"
    return None


def is_only_wrapped(module: Any) -> bool:
    """Whether the module's own `forward` attribute is its class's, inside torch.compile, autocast, TRL's loss or
    accelerate's move of its inputs. A module that is offloaded is refused before it gets here."""
    forward, hook = module.forward, getattr(module, "_hf_hook", None)
    if hook is not None and type(hook).__name__ == "AlignDevicesHook" and not hook.offload:
        forward = module._old_forward if getattr(forward, "args", None) == (module,) else forward
    while True:
        if isinstance(forward, types.MethodType) and forward.__self__ is module:
            forward = forward.__func__
        if forward is type(module).forward:
            return True
        source = getattr(forward, "__globals__", {}).get("__name__", type(forward).__module__)
        if source.startswith("trl.") and inspect.isfunction(forward) and forward.__code__.co_name == "_fused_forward":
            forward = inspect.getclosurevars(forward).nonlocals.get("original_forward")
        elif source.startswith(_MERE_WRAPPERS) and hasattr(forward, "__wrapped__"):
            forward = forward.__wrapped__
        else:
            return False


def _effective_hooks(hooks: dict[int, Any]) -> list[Any]:
    return [hook for hook in hooks.values() if getattr(hook, "__name__", None) not in _IDLE_HOOKS]


def is_opaque(module: Any) -> bool:
    """Whether it runs code that may depend on what we can't see, such as a hook's variables."""
    return _package(type(module).__module__) not in _LIBRARIES or bool(alteration(module))


def _has_its_own_forward(kind: Any) -> bool:
    """It comes from the class's package or from one that transformers uses, and so does each decorator around it."""
    own, functions = _package(kind.__module__), [kind.forward]
    while hasattr(functions[-1], "__wrapped__"):
        functions.append(functions[-1].__wrapped__)
    if own == "transformers":
        functions += (one for one in _helpers(kind) if one.__module__ not in sys.stdlib_module_names)
    sources = (_package(getattr(function, "__globals__", {}).get("__name__", "")) for function in functions)
    return all(source in (own, "torch", "transformers", "kernels") for source in sources)


def _helpers(kind: Any) -> list[Any]:
    """The functions of its file that its `forward` calls, such as apply_rotary_pos_emb."""
    forward = inspect.unwrap(kind.forward)
    named = map(forward.__globals__.get, forward.__code__.co_names) if inspect.isfunction(forward) else ()
    return [one for one in named if inspect.isfunction(one)]


def _package(module_name: str) -> str:
    return module_name.partition(".")[0]


class Snapshot:
    """All that a model's forward pass depends on, but for its tensors' values, which graphs read where they lie."""

    def __init__(self, model: Any) -> None:
        modules = list(model.modules())
        self._modules, self._kinds = modules, list({type(one) for one in modules})
        self._tensors = [*model.parameters(), *model.buffers()]
        self._packed = [one for one in model.parameters() if _is_packed(one) and not one.is_inference()]
        """We may hold dequantised copies of these."""
        seen: set[int] = set()
        self._containers = [*_GLOBAL_HOOKS, *(one for module in modules for one in _containers(vars(module), seen))]
        self._copies, self._facts = [one.copy() for one in self._containers], self._gather()

    def holds(self) -> bool:
        if not _equal(self._containers, self._copies):
            pairs = [pair for pair in zip(self._containers, self._copies, strict=True) if not _equal(*pair)]
            if not all(_equal(*map(_essence, pair)) for pair in pairs):
                return False
            self._copies = [one.copy() for one in self._containers]
        return self._facts == self._gather()

    def _gather(self) -> list[object]:
        places = [(one.data_ptr(), one.dtype, one.shape, one.stride()) for one in self._tensors]
        places += [one._version for one in self._packed]
        return [places, list(map(type, self._modules)), [(kind.forward, _helpers(kind)) for kind in self._kinds]]


def _is_packed(weight: Any) -> bool:
    return bool(weight.element_size() == 1 or not weight.is_floating_point())


def _containers(value: Any, seen: set[int]) -> Iterator[Any]:
    """The dicts, lists and sets in `value`, through configs too."""
    if isinstance(value, transformers.PreTrainedConfig):
        value = vars(value)
    if isinstance(value, dict | list | set) and id(value) not in seen:
        seen.add(id(value))
        yield value
        for name, item in value.items() if isinstance(value, dict) else ():
            if name not in _COME_AND_GO and not any(word in str(name) for word in _NOT_IN_FORWARD):
                yield from _containers(item, seen)


def _equal(one: Any, other: Any) -> bool:
    try:
        return bool(one == other)
    except (RuntimeError, ValueError):  # an array was replaced, and so compared element by element
        return False


def _essence(container: Any) -> Any:
    if not isinstance(container, dict):
        return container
    kept = (name for name, value in container.items() if getattr(value, "__name__", None) not in _IDLE_HOOKS)
    return {name: container[name] for name in kept if name not in _COME_AND_GO}
