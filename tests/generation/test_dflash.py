import re
import warnings

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
pytest.importorskip("dflash.model")

import rtkernels.torch as rkt
from rtkernels import RtkernelsWarning
from rtkernels.generation import Generator, Requests
from rtkernels.generation.drafters.dflash import DFlashDrafter
from tests.generation import dflash_cases as cases
from tests.generation.dflash_cases import BLOCK, config_of, publish, random_drafter
from tests.generation.models import VOCAB, prompts

PARENTS, TRUE_PATH = [-1, 0, 0, 1, 2, 2, 5, 4, 5], [0, 2, 5, 8]


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    earlier = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(earlier)


@pytest.fixture(scope="module")
def model():
    return cases.target()


class Watched(DFlashDrafter):
    """Notes each step's logits and tree by request and length, with no wait for the GPU. Given the `texts` to come, it
    has other trees verified, in which none to three of those tokens lie scattered."""

    def watch(self, batch, device, texts=None):
        nodes, self.texts, self.rows = len(PARENTS), texts, torch.arange(batch, device=device)
        shapes = {"logits": (BLOCK - 1, VOCAB), "tokens": (nodes,), "parents": (nodes,), "scores": (nodes,)}
        self.notes = {name: torch.zeros(batch, 257, *shape, device=device) for name, shape in shapes.items()}
        self.shape = rkt.tree_from_parents(*[torch.tensor([PARENTS] * batch, device=device)] * 2)
        self.decoys = torch.tensor([0 if node in TRUE_PATH else node for node in range(nodes)], device=device)
        return self

    def note(self, name, requests, values):
        self.notes[name][self.rows, requests.lengths.long()] = values.float()  # padding goes to the spare last row

    def predict(self, requests):
        roots, hidden, logits = super().predict(requests)
        self.note("logits", requests, logits)
        return roots, hidden, logits

    def draft(self, requests, budget):
        tree = self.propose(requests, budget)
        for name in ("tokens", "parents", "scores"):
            self.note(name, requests, getattr(tree, name))
        if self.texts is None:
            return tree
        lengths, depths = requests.lengths[:, None], self.shape.depths
        true = self.texts.gather(1, (lengths + depths).clamp(0, self.texts.shape[1] - 1).long())
        tokens = (true + self.decoys + 50 * (depths > (lengths + lengths // 4) % 4)) % VOCAB
        return rkt.tree_from_parents(tokens, self.shape.parents, max_depth=self.max_depth)

    def steps(self, row):
        """The lengths at which a request drafted, and the notes."""
        lengths = self.notes["logits"][row, :-1].flatten(1).ne(0).any(1).nonzero()[:, 0]
        return lengths.tolist(), {name: notes[row, lengths].cpu() for name, notes in self.notes.items()}


def unpadded(output, inputs):
    return [row[(mask == 0).sum() :] for row, mask in zip(output, inputs["attention_mask"], strict=True)]


def watched_decode(model, config, theirs, lengths, new_tokens, planted=True, **settings):
    """Returns the drafter, the texts, and the texts of plain decoding."""
    inputs, settings = prompts(*lengths, device=model.device), {"max_new_tokens": new_tokens, **settings}
    torch.manual_seed(3)
    plain = model if not settings.get("do_sample") else Generator(model, budget=0, max_batch=len(lengths))
    expected = unpadded(plain.generate(**inputs, **settings), inputs)
    texts = torch.nn.utils.rnn.pad_sequence(expected, batch_first=True) if planted else None
    drafter = Watched(config, model, weights=theirs.state_dict()).watch(len(lengths), model.device, texts)
    generator = Generator(model, drafter=drafter, budget=len(PARENTS) - 1, max_batch=len(lengths))
    torch.manual_seed(3)
    return drafter, unpadded(generator.generate(**inputs, **settings), inputs), expected


@pytest.mark.parametrize(
    ("kind", "name"), [*((kind, "llama") for kind in cases.KINDS), ("dflash", "gemma"), ("dflash", "qwen3_5_text")]
)  # gemma takes the general path, and scales its embeddings. Qwen3.5 has recurrent layers
def test_logits_equal_the_packages_at_every_step(kind, name):
    model, config = cases.target(name), config_of(kind)
    theirs = random_drafter(config)
    drafter, texts, expected = watched_decode(model, config, theirs, (55, 9, 1), 20)

    advances = set()
    for row, text in enumerate(texts):
        assert text.tolist() == expected[row].tolist()
        lengths, notes = drafter.steps(row)
        advances |= set(torch.tensor(lengths).diff().tolist())
        wanted = torch.cat([logits for _, logits in cases.predictions(theirs, model, text, lengths)])
        torch.testing.assert_close(notes["logits"], wanted, atol=2e-4, rtol=1e-4)
    assert advances == {1, 2, 3, 4}


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
@pytest.mark.parametrize(("temperature", "sharpened"), [(0, 0.5), (0.6, 0.8)])
def test_scores_are_the_packages_sharpened_and_the_text_is_plain_decodings(model, kind, temperature, sharpened):
    config, settings = config_of(kind), {"do_sample": True, "temperature": temperature} if temperature else {}
    theirs = random_drafter(config, 0.3)
    drafter, texts, expected = watched_decode(model, config, theirs, (7, 4), 6, planted=False, **settings)

    for row, text in enumerate(texts):
        assert text.tolist() == expected[row].tolist()
        lengths, notes = drafter.steps(row)
        for step, (hidden, logits) in enumerate(cases.predictions(theirs, model, text, lengths)):
            tokens, scores, depths = notes["tokens"][step].long(), notes["scores"][step], [0]
            assert tokens[0] == text[lengths[step]]
            for node, parent in enumerate(notes["parents"][step].long().tolist()[1:], 1):
                depths.append(depths[parent] + 1)
                wanted = cases.log_prob(theirs, hidden, logits, depths[parent], tokens[parent], tokens[node], sharpened)
                assert (scores[node] - scores[parent]).item() == pytest.approx(wanted, abs=2e-3)


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_a_trained_drafters_tree_accepts_more_than_its_chain(kind, tmp_path):
    """It is trained only until it half knows the text, so that its second guesses matter."""
    model = cases.target(initializer_range=0.2)
    config, prompt, new_tokens = config_of(kind, num_hidden_layers=1), prompts(4)["input_ids"], 40
    theirs, text = random_drafter(config, 0.05), model.generate(prompt, max_new_tokens=new_tokens + BLOCK)
    cases.train(theirs, model, text[0], first=3, steps=18)

    passes = []
    with model.register_forward_hook(lambda *_: passes.append(1)):
        chain = theirs.spec_generate(model, prompt, new_tokens, None)
    generator = Generator(model, drafter=publish(tmp_path, config, theirs.state_dict()), budget=31)
    output = generator.generate(prompt, max_new_tokens=new_tokens)

    assert output.tolist() == chain.tolist() == text[:, :-BLOCK].tolist()
    assert len(text.unique()) > 25  # and no loop that anything could guess
    assert 1.5 < new_tokens / len(passes) < generator.stats.tokens_per_step


def test_steps_with_no_tree_and_a_grown_cache_keep_the_context(model, monkeypatch):
    config, inputs = config_of("dflash"), prompts(6, 6)
    theirs = random_drafter(config)
    drafter = Watched(config, model, weights=theirs.state_dict()).watch(2, "cpu")
    drafter.reserve(1, 64, 8)
    budgets = iter([0, 0, 8, 0, 8] * 9)
    monkeypatch.setattr("rtkernels.generation.engine.budgets.FixedBudget.choose", lambda *_: next(budgets))
    text = Generator(model, drafter=drafter, budget=8, max_batch=2).generate(**inputs, max_new_tokens=9)[1]

    lengths, notes = drafter.steps(1)
    assert lengths[0] == 8 and len(lengths) > 1
    wanted = torch.cat([logits for _, logits in cases.predictions(theirs, model, text, lengths)])
    torch.testing.assert_close(notes["logits"], wanted, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["dflash", "dflash2"])
def test_garbage_in_padding_and_in_the_weights_gives_trees(model, kind):
    config = config_of(kind)
    weights = random_drafter(config).state_dict()
    drafter = DFlashDrafter(config, model, weights=weights)
    drafter.reserve(1, 64, 64)
    tokens, lengths = torch.tensor([[5] * 64, [-7] * 64, [2**31 - 1] * 64]).int(), torch.tensor([3, -1, -(2**31)]).int()
    requests = Requests(tokens, lengths, torch.zeros(3), torch.tensor([[0], [-1], [2**31 - 1]]).int())
    alone = drafter.draft(Requests(*(field[:1] for field in requests)), 8)
    assert drafter.draft(requests, 8).tokens[0].tolist() == alone.tokens[0].tolist()

    weights["norm.weight"][0] = torch.nan
    generator, inputs = Generator(model, drafter=DFlashDrafter(config, model, weights=weights)), prompts(5)
    assert generator.generate(**inputs, max_new_tokens=4).equal(model.generate(**inputs, max_new_tokens=4))


def test_a_sharded_bfloat16_checkpoint_loads_by_its_name_on_the_hub(model, tmp_path, monkeypatch):
    config, asked = config_of("dflash2"), []
    weights = random_drafter(config).bfloat16().state_dict()
    folder = publish(tmp_path, config, weights, shards=3)
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, revision, **_: asked.append((name, revision)) or folder
    )
    drafters = Generator(model, drafter="lab/tiny-DFlash@v2").drafter, DFlashDrafter(config, model, weights=weights)
    requests = Requests(torch.ones(1, 8).int(), torch.zeros(1).int(), torch.zeros(1), torch.zeros(1, 1).int())
    for drafter in drafters:
        drafter.reserve(1, 64, 8)
    assert asked == [("lab/tiny-DFlash", "v2"), *[("lab/tiny-DFlash", tmp_path.name)] * 4]  # the commit that it was at
    assert drafters[0].draft(requests, 20).scores.equal(drafters[1].draft(requests, 20).scores)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_size": 128}, "its hidden_size is 128, and the model's is 64"),
        ({"vocab_size": 121}, "its vocab_size is 121, and the model's is 120"),
        ({"num_target_layers": 36}, "its num_target_layers is 36, and the model's is 5"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": [1, 5]}}, r"\[1, 5\], and the model has 5 layers"),
        ({"dflash_config": {"mask_token_id": 120, "target_layer_ids": [1]}}, "its mask_token_id is 120"),
        ({"dflash_config": None}, "no mask_token_id, so it is no DFlash checkpoint"),
        ({"architectures": ["DFlash2DraftModel"]}, "no conv_kernel_size"),
        ({"dflash_config": {"mask_token_id": 1}}, "no target_layer_ids"),
        ({"dflash_config": {"mask_token_id": 1, "target_layer_ids": []}}, "should list some of the model's layers"),
        ({"dflash_config": [1]}, "dflash_config is .1.; it should be of type dict"),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"intermediate_size": "wide"}, "malformed"),
        ({"projector_type": "domino"}, "projector_type='domino'"),
        ({"markov_rank": 8, "markov_head_type": "rnn"}, "markov_head_type='rnn'"),
        ({"use_swa": True, "swa_window_size": 4}, "use_swa, but"),
        ({"block_size": 66}, "block_size is 66"),
        ({"head_dim": 32}, "its head_dim is 32"),
        ({"num_hidden_layers": 3}, "lack layers.2"),
        ({"intermediate_size": 64}, r"gate_proj.weight is \[128, 64\]; by its config it is \[64, 64\]"),
    ],
)
def test_a_checkpoint_that_does_not_fit_is_refused(model, tmp_path, changes, message):
    folder = publish(tmp_path, config_of("dflash", **changes), random_drafter(config_of("dflash")).state_dict())
    with pytest.raises(ValueError, match=message):
        DFlashDrafter(folder, model)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_damaged_file_is_named(model, tmp_path, file):
    publish(tmp_path, config_of("dflash"), random_drafter(config_of("dflash")).state_dict())
    (tmp_path / file).write_bytes((tmp_path / file).read_bytes()[:99])
    with pytest.raises(ValueError, match=f"{file} is damaged"):
        DFlashDrafter(tmp_path, model)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("file", "text", "message"),
    [
        ("config.json", "[]", "holds a list"),
        ("config.json", '{"model_type": "llama"}', "no DFlash, DSpark or EAGLE-3 drafter"),
        ("config.json", '{"speculators_model_type": "peagle"}', "its kind is peagle"),
        ("model.safetensors.index.json", "{}", "has no weight_map"),
        ("model.safetensors.index.json", '{"weight_map": {"fc.weight": "lost"}}', "lost is damaged or missing"),
    ],
)
def test_a_file_of_another_form_is_named(model, tmp_path, file, text, message):
    publish(tmp_path, config_of("dflash"), {"fc.weight": torch.zeros(1)})
    (tmp_path / file).write_text(text)
    with pytest.raises(ValueError, match=message):
        Generator(model, drafter=tmp_path)


def _paired(weight):
    """From halves to neighbours, in each head."""
    return weight.unflatten(0, (-1, 2, 32)).transpose(1, 2).flatten(0, 2)


@pytest.mark.every_case
@pytest.mark.parametrize(
    ("settings", "part", "change"),
    [
        ({"attention_value_scale": 0.25}, "v_proj", lambda weight: weight * 4),
        ({"use_gemma_norm": True}, "norm", lambda weight: weight - 1),
        ({"rope_is_neox_style": False}, r"\.[qk]_", _paired),
        ({"use_sliding_window": False, "sliding_window": None, "use_swa": True, "swa_window_size": 4}, "^$", None),
        ({"is_causal": None, "causal": False}, "^$", None),
    ],
)
def test_other_engines_settings_give_what_the_same_network_does_in_the_packages_terms(model, settings, part, change):
    config = config_of("dflash2, sliding both ways")
    theirs = random_drafter(config)
    weights = {name: change(one) if re.search(part, name) else one for name, one in theirs.state_dict().items()}
    drafter = Watched(config | settings, model, weights=weights).watch(1, "cpu")
    (text,) = Generator(model, drafter=drafter, budget=len(PARENTS) - 1).generate(**prompts(9), max_new_tokens=3)
    lengths, notes = drafter.steps(0)
    wanted = torch.cat([logits for _, logits in cases.predictions(theirs, model, text, lengths)])
    torch.testing.assert_close(notes["logits"], wanted, atol=2e-4, rtol=1e-4)


def test_the_drafter_follows_the_model_to_another_type():
    model, config = cases.target(), config_of("dflash")
    generator = Generator(model, drafter=DFlashDrafter(config, model, weights=random_drafter(config).state_dict()))
    generator.generate(**prompts(5), max_new_tokens=4)
    model.half()
    got = generator.generate(**prompts(5), max_new_tokens=4)
    assert got.equal(Generator(model, budget=0).generate(**prompts(5), max_new_tokens=4))


def test_odd_weights_are_named(model):
    config = config_of("dflash")
    weights = random_drafter(config).state_dict()
    with pytest.warns(RtkernelsWarning, match="not used, such as extra.weight"):
        DFlashDrafter(config, model, weights=weights | {"extra.weight": torch.zeros(1)})
    with pytest.raises(ValueError, match="float8_e4m3fn; quantised"):
        DFlashDrafter(config, model, weights=weights | {"fc.weight": weights["fc.weight"].to(torch.float8_e4m3fn)})


@pytest.mark.parametrize(
    ("device", "kind", "planted"),
    [
        ("cpu", "dflash", True),
        pytest.param("cuda", "dflash", False, marks=pytest.mark.gpu),
        pytest.param("cuda", "dflash", True, marks=pytest.mark.gpu),
        pytest.param("cuda", "dflash2", False, marks=pytest.mark.gpu),
    ],
)
def test_in_bfloat16_and_on_a_gpu_in_a_graph(device, kind, planted):
    """Rounding may turn a near tie, so each text is judged by what float32 makes of that same text."""
    config = config_of(kind)
    theirs, exact = random_drafter(config).bfloat16().float(), cases.target(dtype=torch.bfloat16).float()
    model = cases.target(dtype=torch.bfloat16, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RtkernelsWarning)  # such as that a step can't be captured
        drafter, texts, _ = watched_decode(model, config, theirs, (55, 20, 9), 20, planted)

    for row, text in enumerate(text.cpu() for text in texts):
        lengths, notes = drafter.steps(row)
        wanted = torch.cat([logits for _, logits in cases.predictions(theirs, exact, text, lengths)])
        errors = (notes["logits"] - wanted).flatten(1).norm(dim=1) / wanted.flatten(1).norm(dim=1)
        logits = exact(text[None]).logits[0, -21:-1]
        assert len(lengths) >= 4 and errors.max() < (0.04 if kind == "dflash" else 0.15)
        assert notes["scores"].isfinite().all() and (notes["tokens"][:, 0] == text[lengths]).all()
        assert (logits.amax(1) - logits.gather(1, text[-20:, None])[:, 0]).max() < 0.2
