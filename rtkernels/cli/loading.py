"""A model and its prompts, by name, for the commands."""

import os
from collections.abc import Callable
from typing import Any

import safetensors
import torch
import transformers
from torch import Tensor
from transformers.quantizers import AutoHfQuantizer

from rtkernels import settings
from rtkernels.generation import compressed_experts
from rtkernels.runtime.device import parse_device


def choose_device(name: str | None) -> Any:
    name = name or settings.default_device() or ("cuda" if torch.cuda.is_available() else "cpu")
    kind, ordinal = parse_device(name, "--device")
    if kind == "cuda" and (ordinal or 0) >= torch.cuda.device_count():
        raise ValueError(f"--device is {name!r}, but torch sees {torch.cuda.device_count()} GPUs")
    return torch.device(name)


def load_model(name: str, device: Any) -> tuple[Any, Any]:
    """The model and its tokenizer. Its `generate` gives one text as a tensor, and ends it at the EOS of either."""
    if name.startswith((".", os.sep)) and not os.path.isdir(name):
        raise ValueError(f"{name} is no folder; a model is a folder with a config.json, or a hub name")
    try:
        with compressed_experts():
            model = _language_model(name, lambda auto: auto.from_pretrained(name, dtype=_dtype(device)))
    except safetensors.SafetensorError as error:
        raise ValueError(f"the weights of {name} are damaged: {error}") from None
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    if not tokenizer.chat_template and model.config.get_text_config() is not model.config:
        tokenizer.chat_template = transformers.ProcessorMixin.get_processor_dict(name)[0].get("chat_template")
    config = model.generation_config
    ends = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    config.eos_token_id = [one for one in dict.fromkeys([*ends, tokenizer.eos_token_id]) if one is not None] or None
    config.num_beams, config.num_return_sequences, config.return_dict_in_generate = 1, 1, False
    return model.to(device), tokenizer


def random_model(config: Any, device: Any, dtype: Any = None) -> Any:
    """`config` is one, or the name of a model that has it. If it is quantised, so are the weights."""
    if isinstance(config, str):
        config = transformers.AutoConfig.from_pretrained(config)
    dtype = dtype or _dtype(device)
    quantization = getattr(
        config, "quantization_config", getattr(config.get_text_config(), "quantization_config", None)
    )
    with torch.device("meta") if quantization else device:
        model = _language_model(config.name_or_path, lambda auto: auto.from_config(config, dtype=dtype)).eval()
    return _filled(_quantized(model, quantization, device), device) if quantization else model


def _quantized(model: Any, quantization: Any, device: Any) -> Any:
    """With the modules that loading a checkpoint would give it."""
    with compressed_experts():
        quantizer = model.hf_quantizer = AutoHfQuantizer.from_config(quantization, pre_quantized=True)
    if (method := quantizer.quantization_config.quant_method) not in ("fp8", "compressed-tensors"):
        raise ValueError(f"random weights can be quantised as fp8 or compressed-tensors, but the config has {method}")
    quantizer.validate_environment(device_map={"": device})
    quantizer.preprocess_model(model)
    return model.eval()


@torch.no_grad()  # type: ignore[untyped-decorator]
def _filled(model: Any, device: Any) -> Any:
    """Quantised weights come out about as large as transformers makes others."""
    model.to_empty(device=device)
    for module in model.modules():
        own = dict(module.named_parameters(recurse=False))
        module._is_hf_initialized = any(one.dtype in (torch.float8_e4m3fn, torch.int32) for one in own.values())
        for name, weight in own.items() if module._is_hf_initialized else ():
            if name.endswith("_shape"):
                weight.copy_(torch.tensor([module.out_features, module.in_features]))
            elif weight.dtype == torch.int32:
                weight.view(torch.uint8).random_(256)
            elif weight.dtype == torch.float8_e4m3fn:
                weight.view(torch.uint8).random_(256).bitwise_and_(0b11001111)  # up to 7.5
            else:
                weight.fill_(2**-8 if "scale" in name else 0)
            weight._is_hf_initialized = True
    model.initialize_weights()
    model.tie_weights()
    return model


def _language_model(name: str, make: Callable[[Any], Any]) -> Any:
    """Each auto class is asked, as only they can follow an adapter's checkpoint to the config of its base."""
    for auto in (transformers.AutoModelForCausalLM, transformers.AutoModelForMultimodalLM):
        try:
            return make(auto)
        except ValueError as error:
            if "Unrecognized configuration class" not in str(error):
                raise
    raise ValueError(f"{name} is neither a causal language model nor a multimodal one")


def stop_settings(model: Any, tokenizer: Any) -> dict[str, Any]:
    """For `generate`: the config's stop strings. Given the tokenizer, it would sort the vocabulary in every call."""
    if not (strings := model.generation_config.stop_strings):
        return {}
    criteria = transformers.StoppingCriteriaList([transformers.StopStringCriteria(tokenizer, strings)])
    return {"stop_strings": None, "stopping_criteria": criteria}


def encode(tokenizer: Any, prompt: str, device: Any, thinking: bool = True) -> Tensor:
    """[1, tokens]: as a user's turn, if the model has a chat template. `thinking` leaves that to its default."""
    if tokenizer.chat_template:
        content = prompt if _takes_strings(tokenizer) else [{"type": "text", "text": prompt}]
        chat = [{"role": "user", "content": content}]
        switch = {} if thinking else {"enable_thinking": False, "thinking": False}  # DeepSeek's and Granite's name
        tokens = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, **switch)
    else:
        tokens = tokenizer(prompt)
    if not tokens["input_ids"]:
        raise ValueError("the prompt is empty")
    return torch.tensor([tokens["input_ids"]], device=device)


def _takes_strings(tokenizer: Any) -> bool:
    """A multimodal model's template may read only a list of parts, and silently drop a string."""
    return "rtkernels" in tokenizer.apply_chat_template([{"role": "user", "content": "rtkernels"}], tokenize=False)


def describe(device: Any) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def _dtype(device: Any) -> Any:
    return torch.bfloat16 if device.type == "cuda" else torch.float32
