"""What a model's layers are like, found by running it, and whether trees can be verified on it at all.

Verifying a tree is right if tokens meet only in attention and the recurrences that we stand in for, if they know their
place only from `position_ids`, and if every mask is causal, with or without a window or chunks. Each is tested.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from rtkernels.generation.models import interface
from rtkernels.generation.models.alterations import is_opaque
from rtkernels.generation.models.query_scales import scales_queries
from rtkernels.generation.models.recurrent import NoStandInError
from rtkernels.generation.models.rope import long_rope_length, own_frequencies, rope_settings
from rtkernels.generation.state.keys_and_values import HEAD_SIZES, AttentionLayer
from rtkernels.generation.state.recurrent import ConvLayer, RecurrenceLayer, RecurrentLayer
from rtkernels.ops.layers.base import PIECE
from rtkernels.ops.recurrent.conv import MAX_TAPS
from rtkernels.ops.recurrent.recurrence import MAX_KEY_SIZE
from rtkernels.reference.attention import window_start

PROBE_TOKENS = 8

MOST_POSITIONS = (1 << 24) - 4096

NO_MORE_EMBEDDINGS = "it has no more position embeddings"
WHY_NAN = "look for NaN in its weights, or for an overflow, which is likelier in float16 than in bfloat16"

_PROBE_TRIES = 3
_SPARSE_KINDS = {"indexed_attention", "deepseek_sparse_attention"}
_COMPRESSED_KINDS = {"compressed_sparse_attention", "heavily_compressed_attention"}
_ATTENTION_KINDS = {"full_attention", "sliding_attention", "chunked_attention", *_SPARSE_KINDS}
_UNMIXED_KINDS = {"mlp", "moe", "dummy"}
_RECURRENT_KINDS = {"linear_attention", "conv", "hybrid", "hybrid_sliding"}
_HARMLESS_TENSORS = {"position_ids", "cache_position", "s_aux"}


class UnsupportedModelError(ValueError):
    """The model can't be decoded with trees. The message says why."""


class Source(NamedTuple):
    """Whose keys and values an attention layer reads."""

    state: int
    is_own: bool


@dataclass(frozen=True)
class Anatomy:
    layers: list[AttentionLayer]
    """Those with keys and values of their own. A head that is none of HEAD_SIZES is padded with zeros."""
    sources: list[Source]
    """For every attention layer."""
    recurrent: list[RecurrentLayer]
    vocab_size: int
    max_positions: int
    why_no_more: str
    long_rope_length: int | None
    counts_columns: bool
    """Whether it scales queries by their columns, as Llama 4 does."""
    is_sparse: bool
    """Whether an indexer or a compressor gives its attention what it sees. We must know its classes to follow that."""
    dtype: Any
    device: Any
    probe_tokens: Tensor
    """[1, PROBE_TOKENS]."""
    probe_keys: Tensor
    """The first layer's keys for those: [1, PROBE_TOKENS, kv_heads, D]."""


def examine(model: Any) -> Anatomy:
    config = model.config.get_text_config()
    device, dtype = _check_declared(model, config)
    limit = _length_limit(model, config)
    own_frequencies(shadow := interface.with_our_attention(model, masked=True))
    positions = torch.arange(PROBE_TOKENS, device=device)[None]
    for shift in range(_PROBE_TRIES):  # one token that overflows doesn't make a model useless
        tokens = ((positions + 1) * (config.vocab_size - 1) // (PROBE_TOKENS + 1) + shift) % config.vocab_size
        forward = _Probe(model, shadow, tokens, positions, limit[0])
        if (forward.seen[-1].amax(-1) > -torch.inf).all():
            break
    else:
        raise ValueError(f"{type(model).__name__}'s own logits are NaN; {WHY_NAN}")
    backward = _Probe(model, shadow, tokens.flip(1), positions.flip(1), limit[0])

    _check_mixers(model, config, forward)
    for one, reversed_one in zip(forward.seen, backward.seen, strict=True):
        if not relative_errors(reversed_one.flip(1), one).median() <= (1e-3 if dtype == torch.float32 else 0.03):
            raise refusal(model, "a token's result depends on more than attention and position_ids")
    if any(map(is_opaque, model.modules())):
        _check_hooks(model, shadow, forward, backward)
    # Where only transformers' own cache has a window, a long text's result depends on how much of it was the prompt.
    theirs = transformers.DynamicCache(config=config)
    for layer, index in zip(forward.layers, interface.keyed_layers(theirs), strict=False):
        if layer.window is None and (cached := theirs.layers[index]).is_sliding:
            limit = min(limit, (cached.sliding_window, "its config has a sliding window that its masks don't apply"))
    sizes = (forward.seen[-1].shape[-1], *limit, long_rope_length(config), any(map(scales_queries, model.modules())))
    is_sparse = forward.is_sparse or any(map(interface.has_compressor, model.modules()))
    rest = (*sizes, is_sparse, dtype, device, tokens, forward.seen[1])
    return Anatomy(forward.layers, forward.sources, forward.recurrent, *rest)


def _check_mixers(model: Any, config: Any, probe: "_Probe") -> None:
    """Every layer that mixes tokens must have called us."""
    kinds = list(getattr(config, "layer_types", None) or ())
    recurrences = sum(isinstance(layer, RecurrenceLayer) for layer in probe.recurrent)
    is_stateful = getattr(model, "_is_stateful", False) and config.model_type != "deepseek_v4"  # by its compressors
    if recurrences < kinds.count("linear_attention") or (is_stateful and not probe.recurrent):
        raise refusal(model, "it has recurrent layers that aren't Gated DeltaNet, KDA or Mamba-2")
    if not probe.layers:
        raise refusal(model, "none of its layers uses transformers' attention interface")
    others = len({layer.cache_index for layer in probe.recurrent}) + sum(kind in _UNMIXED_KINDS for kind in kinds)
    if len(probe.sources) + others < getattr(config, "num_hidden_layers", 0):
        raise refusal(model, f"only {len(probe.sources)} of its {config.num_hidden_layers} layers are attention")


def _check_hooks(model: Any, shadow: Any, forward: "_Probe", backward: "_Probe") -> None:
    """The user's code sees trees and rows in our order, so it must treat every token alike. Passes of one shape round
    alike, which leaves no room for a hook that steers only the last token, or only one row."""
    tokens, positions, logits = forward.tokens, forward.positions, forward.seen[-1]
    twice = _Probe(model, shadow, tokens.expand(2, -1), positions.expand(2, -1), forward.max_length).seen[-1]
    alone = _Probe(model, shadow, tokens[:, :1], positions[:, :1], forward.max_length).seen[-1]
    if not (
        relative_errors(backward.seen[-1].flip(1), logits).max() <= 1e-3
        and relative_errors(twice[:1], twice[1:]).max() <= 1e-3
        and relative_errors(alone, logits[:, :1]).max() <= (1e-3 if model.dtype == torch.float32 else 0.1)
    ):
        raise refusal(model, "a hook, or a module of your own, treats tokens by their place in the pass")


def refusal(model: Any, reason: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"{type(model).__name__} can't be decoded with trees: {reason}")


def relative_errors(got: Tensor, wanted: Tensor) -> Tensor:
    """For each token of two [B, tokens, ...] tensors."""
    got, wanted = (one.flatten(2).float().nan_to_num(torch.nan, neginf=0) for one in (got, wanted))  # as if banned
    return (got - wanted).norm(dim=-1) / wanted.norm(dim=-1).clamp(min=1e-30)


def _check_declared(model: Any, config: Any) -> tuple[Any, Any]:
    """Refuse what needs no run to see. Returns the model's device and type."""
    devices, dtype = {weight.device for weight in model.parameters()}, model.dtype
    kinds = set(getattr(config, "layer_types", None) or ()) - _ATTENTION_KINDS - _RECURRENT_KINDS - _UNMIXED_KINDS
    if any(map(interface.has_compressor, model.modules())):
        kinds -= _COMPRESSED_KINDS
    if model.config.is_encoder_decoder:
        raise refusal(model, "it has an encoder")
    if not model.can_generate() or model.get_output_embeddings() is None:
        raise refusal(model, "it has no language-model head; load it with AutoModelForCausalLM")
    if kinds:
        raise refusal(model, f"it has {' and '.join(sorted(kinds))} layers")
    attention = transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS.get(config._attn_implementation)
    if attention and not getattr(attention, "func", attention).__module__.startswith("transformers."):
        raise refusal(model, f"its attention, {config._attn_implementation!r}, is a function of your own")
    if len(devices) > 1:
        raise refusal(model, f"its weights lie on {' and '.join(sorted(map(str, devices)))}, not on one device")
    (device,) = devices
    if device.type not in ("cuda", "cpu"):
        raise refusal(model, f"it is on {device}, not on an NVIDIA GPU or the CPU")
    if dtype not in (torch.bfloat16, torch.float16) and (device.type, dtype) != ("cpu", torch.float32):
        raise refusal(model, f"it is {dtype} on {device}; load it with dtype=torch.bfloat16")
    if any(isinstance(one, torch.nn.Dropout) and one.training and one.p for one in model.modules()):
        raise refusal(model, "its dropout is on; call model.eval()")
    return device, dtype


def _length_limit(model: Any, config: Any) -> tuple[int, str]:
    """The most positions that we can decode as `generate` does, and why. Most kinds of RoPE go on for ever."""
    declared = getattr(config, "max_position_embeddings", None) or 0
    if any("long_mscale" in rope for rope in rope_settings(config)) and (length := long_rope_length(config)):
        return length, "past that, its RoPE changes its scale with the length of each pass"
    if not 0 < declared < MOST_POSITIONS:
        return MOST_POSITIONS, "that is our own limit"
    if any("dynamic" in rope.get("rope_type", "") for rope in rope_settings(config)):
        return declared, "past that, its dynamic RoPE changes its frequencies at every token"
    if any(name.endswith("inv_freq") for name, _ in model.named_buffers()):
        return MOST_POSITIONS, "that is our own limit"
    return declared, NO_MORE_EMBEDDINGS


class _Probe:
    """One pass in which every token sees only itself. `seen` has each attention layer's q and k, then the logits."""

    def __init__(self, model: Any, shadow: Any, tokens: Tensor, positions: Tensor, max_length: int) -> None:
        self.model, self.max_length, self.tokens, self.positions = model, max_length, tokens, positions
        self.layers: list[AttentionLayer] = []
        self.sources: list[Source] = []
        self._stored: list[tuple[Tensor, Tensor]] = []
        self.recurrent: list[RecurrentLayer] = []
        self.seen: list[Tensor] = []
        self.masks: list[tuple[Tensor, Any, int | None]] = []
        # transformers' SDPA leaves out the cap, and it is this model's own output that we have to match.
        self.caps = model.config.get_text_config()._attn_implementation != "sdpa"
        self.device = tokens.device
        self.is_sparse = not _SPARSE_KINDS.isdisjoint(
            getattr(model.config.get_text_config(), "layer_types", None) or ()
        )
        inputs = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "position_ids": positions}
        try:
            output = interface.run(shadow, self, **inputs, use_cache=False, return_dict=True)
        except NoStandInError as error:
            raise refusal(model, str(error)) from None
        except (TypeError, KeyError, IndexError, AttributeError) as error:
            raise refusal(model, f"it doesn't run on transformers' attention interface ({error!r})") from error
        self.seen.append(output.logits)

    def make_mask(self, mask_function: Any, local_size: int | None = None, **_: Any) -> Tensor:
        mask = torch.ones(1, 1, *[self.tokens.shape[1]] * 2, dtype=torch.bool, device=self.device).tril()
        self.masks.append((mask, mask_function, local_size))
        return mask

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **kwargs: Any) -> Tensor:
        visible = mask[0] if mask else kwargs.pop("attention_mask", None)
        is_chosen = self.is_sparse and kwargs.pop("indices", visible) is not None
        window, chunked = (None, False) if is_chosen else self._window(visible)
        width = max(q.shape[-1], v.shape[-1])
        if unknown := sorted(name for name in kwargs.keys() - _HARMLESS_TENSORS if isinstance(kwargs[name], Tensor)):
            raise refusal(self.model, f"its attention takes {unknown[0]}, which our kernels don't")
        if kwargs.get("dropout"):
            raise refusal(self.model, "its dropout is on; call model.eval()")
        if not q.shape[2] == k.shape[2] == self.tokens.shape[1] or k.shape[1] != v.shape[1]:
            raise refusal(self.model, "its keys and values aren't one for each token and KV head")
        if width > max(HEAD_SIZES):
            raise refusal(self.model, f"its heads are {width} wide, and our kernels' at most {max(HEAD_SIZES)}")
        layer = AttentionLayer(
            heads=q.shape[1],
            kv_heads=k.shape[1],
            head_size=min(size for size in HEAD_SIZES if size >= width),
            scale=float(kwargs.get("scaling") or q.shape[-1] ** -0.5),
            window=window,
            soft_cap=kwargs.get("softcap") if self.caps else None,
            widths=(k.shape[-1], v.shape[-1]),
            chunked=chunked,
        )
        self._add(layer, k, v)
        self.seen += [q.transpose(1, 2), k.transpose(1, 2)]
        return v.repeat_interleave(q.shape[1] // v.shape[1], 1).transpose(1, 2).contiguous()

    def convolve(self, layer: ConvLayer, x: Tensor, weight: Tensor, bias: Tensor | None, activation: Any) -> Tensor:
        if layer.channels % PIECE or not 2 <= layer.taps <= MAX_TAPS or activation not in (None, "silu"):
            what = f"{layer.channels} channels, a width of {layer.taps} and the activation {activation}"
            raise refusal(self.model, f"our kernels have no convolution with {what}")
        self.recurrent.append(layer)
        return x.contiguous()

    def recur(self, layer: RecurrenceLayer, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Tensor:
        if layer.key_size % PIECE or layer.value_size % PIECE or layer.key_size > MAX_KEY_SIZE:
            raise refusal(self.model, f"our kernels have no recurrent state of {layer.key_size} x {layer.value_size}")
        self.recurrent.append(layer)
        return v.contiguous()

    def _add(self, layer: AttentionLayer, k: Tensor, v: Tensor) -> None:
        for index, (keys, values) in enumerate(self._stored):
            if keys is k and values is v and self.layers[index] == layer:
                return self.sources.append(Source(index, is_own=False))
        self.sources.append(Source(len(self.layers), is_own=True))
        self.layers.append(layer)
        self._stored.append((k, v))

    def _window(self, mask: Any) -> tuple[int | None, bool]:
        """And whether it is a chunk. Goes by the mask, as transformers' own attention does."""
        for made, visible, window in self.masks:
            if not isinstance(mask, Tensor) or (mask.data_ptr(), mask.shape) != (made.data_ptr(), made.shape):
                continue
            for chunked in (False, True) if window else (False,):
                if self._is_causal(visible, window, chunked):
                    return (window, chunked) if window and window < self.max_length else (None, False)
            raise refusal(self.model, "its attention mask isn't causal, with or without a window or chunks")
        raise refusal(self.model, "it makes attention masks of its own")

    def _is_causal(self, visible: Any, window: int | None, chunked: bool) -> bool:
        """Rows at the start and the far end are checked."""
        zero, far = torch.zeros((), dtype=torch.long, device=self.device), 2 * (window or 0) + 9000
        for row in (1, min(self.max_length, far) - 1, min(self.max_length, far)):
            columns, first = torch.arange(row + 2, device=self.device), window_start(row, window or far + 1, chunked)
            if not (visible(zero, zero, zero + row, columns) == (columns >= int(first)) & (columns <= row)).all():
                return False
        return True
