"""The fused layers with their real kernels, where there is no GPU. The CPU's references take any strides, and sum in
any order, so they hide a view that a kernel refuses and a result that isn't exact."""

import numpy as np
import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers", "5")

import rtkernels as rk
from rtkernels.generation import Generator
from rtkernels.generation.models import projections
from rtkernels.runtime.layout import element_strides
from rtkernels.torch import custom_op
from tests.conftest import why_not
from tests.generation.models import kept_table, prompts, tiny
from tests.generation.test_exact import bits

pytestmark = pytest.mark.skipif(not why_not(), reason="test_exact.py runs on this GPU")
OF_LAYERS = ("layers", "recurrent", "experts", "attention", "kv")


@pytest.fixture
def kernels(cuda, monkeypatch):
    """The emulator's memory is the host's, so its kernels can work on torch's CPU tensors where they lie."""
    from rtkernels.runtime.array import array_at
    from rtkernels.runtime.device import get_device
    from rtkernels.runtime.layout import layout_of
    from rtkernels.runtime.memory import Buffer

    def in_place(one):
        if not isinstance(one, np.ndarray):
            return one
        layout = layout_of(one.shape, element_strides(one.strides, one.dtype), one.dtype, 0)
        return array_at(Buffer(get_device(), one.ctypes.data, one), one.ctypes.data, layout)

    def run(operation, arrays, options, *where, on_the_cpu=custom_op.run):
        if type(operation).__module__.split(".")[2] not in OF_LAYERS:
            return on_the_cpu(operation, arrays, options, *where)
        with rk.Stream() as stream:
            results = [
                one.numpy() for one in on_the_cpu(operation, (*map(in_place, arrays),), options, None, None, None)
            ]
            stream.synchronize()
        return results

    monkeypatch.setattr(custom_op, "run", run)
    monkeypatch.setattr(projections, "_streams", lambda weight: True)


def check(model, oracle, paths=("fused", "mla")):
    for weight in model.parameters():
        weight.data = weight.data.clone()  # aligned, as on a GPU
    inputs, settings = prompts(7), {"max_new_tokens": 5}
    (wanted,) = bits(Generator(model, budget=0), inputs, **settings)
    generator = Generator(model, drafter=kept_table(), budget=5)
    assert bits(generator, inputs, **settings) == [wanted] == bits(generator, inputs, **settings)
    assert generator.path in paths and generator.stats.tokens_per_step > 1
    tokens, log_probs = map(torch.tensor, wanted)
    logits = oracle.float()(torch.cat([inputs["input_ids"][0], tokens])[None]).logits[0, 6:-1]
    assert (logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0] - log_probs).abs().median() < 0.05


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name", ["qwen3_5_moe_text", "gemma4_text", "gemma4_text, keys as values", "phi3", "mistral4", "glm_moe_dsa"]
)
def test_a_family(kernels, name):
    model = tiny(name, torch.bfloat16, num_attention_heads=2, num_key_value_heads=2, initializer_range=0.08)
    check(model, model)


@pytest.mark.exhaustive
def test_compressed_attention(kernels):
    check(*[tiny("deepseek_v4", torch.bfloat16, num_attention_heads=2)] * 2, paths=["general"])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("name", "kind"), [("qwen3_moe", "int4, zero points"), ("deepseek_v3, mla", "fine-grained fp8")]
)
def test_a_quantised_checkpoint(kernels, name, kind, tmp_path):
    pytest.importorskip("compressed_tensors")
    from tests.generation.test_quantized import pair

    check(
        *pair(
            tiny(name, torch.bfloat16, num_attention_heads=2, num_key_value_heads=2, initializer_range=0.08),
            kind,
            tmp_path,
        )
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", ["mtp, qwen3.5", "eagle, norms", "dspark"])
def test_a_trained_drafter(kernels, kind, tmp_path, monkeypatch):
    from tests.generation.test_trained_drafters import KINDS

    monkeypatch.setattr(f"{__name__}.OF_LAYERS", (*OF_LAYERS, "tree", "logits", "recycle"))
    oracle, text = KINDS[kind](tmp_path), prompts(7)["input_ids"]
    name, model = oracle.save(tmp_path), oracle.model
    with torch.no_grad(), torch.compiler.set_stance("force_eager"):
        text = model.generate(text, max_new_tokens=1)
        wanted = (2 * oracle.chains(torch.cat([text[0], text[0, :1]]), torch.tensor([7]), 1)[0, 0]).log_softmax(-1)
    generator, trees = Generator(model.bfloat16(), drafter=name, budget=3), []
    generator.drafter.levels, propose = 2, generator.drafter.propose
    generator.drafter.propose = lambda *given: trees.append(propose(*given)) or trees[-1]
    generator.generate(text[:, :-1], max_new_tokens=3)
    assert trees[0].tokens[0, 0] == text[0, -1] and abs(trees[0].scores[0, 1] - wanted[trees[0].tokens[0, 1]]) < 0.3
