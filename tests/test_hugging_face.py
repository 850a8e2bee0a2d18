"""The Hugging Face example, on small random models, so that nothing is downloaded."""

import copy

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from examples.hugging_face import decode, generate

SIZES = {
    "vocab_size": 97,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "hidden_size": 32,
    "initializer_range": 0.3,
}
CONFIGS = {
    "gpt2": lambda: transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=None),
    "qwen3": lambda: transformers.Qwen3Config(**SIZES, num_key_value_heads=2, head_dim=8, intermediate_size=64),
}


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tokens_equal_generate(kind, where):
    torch.manual_seed(0)
    target = transformers.AutoModelForCausalLM.from_config(CONFIGS[kind]()).eval().to(where)
    drafter = copy.deepcopy(target)
    with torch.inference_mode():
        for weight in drafter.parameters():
            weight += 0.02 * torch.randn_like(weight)
        expected = generate(target, [5, 6, 7], 40)
        (chain, chain_passes), (tree, tree_passes) = (
            decode(target, drafter, [5, 6, 7], 40, 5, budget) for budget in (None, 48)
        )
        assert chain == tree == expected and max(tree_passes, chain_passes) < 30

        target.generation_config.eos_token_id = expected[17]
        assert decode(target, drafter, [5, 6, 7], 40, 5, 48)[0] == expected[: expected.index(expected[17]) + 1]
