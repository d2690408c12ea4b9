"""`speculative_generate` against each model's own `generate`."""

import itertools

import pytest
import torch
import transformers
from scipy import stats

import lantern_kernels as lk
from lantern_kernels.adapters.transformers import speculative_generate

SIZES = {
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "initializer_range": 0.25,
    "pad_token_id": 0,
}
IDS = torch.tensor([[3, 4, 5, 6, 9], [0, 0, 7, 2, 9]])
PADDED = {"input_ids": IDS, "attention_mask": (IDS > 0).long()}


def qwen(vocabulary=12, **changes):
    config = transformers.Qwen2Config(vocab_size=vocabulary, **SIZES | changes)
    return transformers.Qwen2ForCausalLM(config).eval(), PADDED


def sliding_qwen():
    return qwen(use_sliding_window=True, sliding_window=6, max_window_layers=1)


def eager_qwen3():
    config = transformers.Qwen3Config(
        vocab_size=12, head_dim=8, attn_implementation="eager", **SIZES
    )
    return transformers.Qwen3ForCausalLM(config).eval(), PADDED


def imagegpt():
    """Its table of positions has no room past the last token."""
    sizes = {"n_positions": 24, "n_embd": 32, "n_layer": 2, "n_head": 2, "initializer_range": 0.25}
    config = transformers.ImageGPTConfig(vocab_size=13, **sizes)
    model = transformers.ImageGPTForCausalImageModeling(config).eval()
    return model, {"input_ids": torch.tensor([[12], [12]])}


def glm_image():
    """Its positions are those of a 4 by 6 image, which the prompt's pass leaves in the model."""
    rope = {"rope_type": "default", "rope_theta": 100, "partial_rotary_factor": 0.5}
    text = {"vocab_size": 14, "vision_vocab_size": 11, "eos_token_id": None}
    config = transformers.GlmImageConfig(
        text_config=SIZES | text | {"rope_parameters": rope | {"mrope_section": [2, 1, 1]}},
        vision_config={
            "depth": 1,
            "hidden_size": 8,
            "num_heads": 1,
            "intermediate_size": 8,
            "image_size": 32,
        },
        vq_config={"embed_dim": 4, "num_embeddings": 9, "latent_channels": 8},
        image_token_id=13,
        image_start_token_id=9,
        image_end_token_id=10,
    )
    grids = {
        "image_grid_thw": torch.tensor([[1, 4, 6]] * 2),
        "images_per_sample": torch.tensor([1, 1]),
    }
    return transformers.GlmImageForConditionalGeneration(config).eval(), PADDED | grids


def counted(model):
    """A list that gets an entry for each pass."""
    passes = []
    model.register_forward_hook(lambda *_: passes.append(1))
    return passes


def speculate(model, **options):
    return model.generate(custom_generate=speculative_generate, **options)


@pytest.mark.parametrize("build", [qwen, sliding_qwen, eager_qwen3, imagegpt, glm_image])
def test_greedy_tokens_and_scores_are_the_models_own(build):
    model, inputs = build()
    options = inputs | {"max_new_tokens": 24, "do_sample": False}
    options |= {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    theirs = model.generate(**options)
    ours = speculate(model, row=6, nodes=8, **options)
    assert type(ours) is type(theirs) and ours.keys() == theirs.keys()
    assert torch.equal(ours.sequences, theirs.sequences)
    torch.testing.assert_close(ours.scores, theirs.scores, atol=1e-4, rtol=0)
    torch.testing.assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("build", [qwen, sliding_qwen, imagegpt, glm_image])
def test_a_seed_gives_one_sample_in_fewer_passes(build):
    model, inputs = build()
    options = inputs | {"max_new_tokens": 24, "do_sample": True, "temperature": 3.0, "top_k": 9}
    plain = speculate(model, nodes=1, seed=4, **options)
    assert torch.equal(speculate(model, row=6, seed=[4, 5], **options), plain)
    passes = counted(model)
    assert torch.equal(speculate(model, row=6, seed=4, **options), plain)
    assert len(passes) < 22  # and the audit has not run again
    unseeded = [speculate(model, **options) for _ in range(2)]
    torch.manual_seed(1)
    first = speculate(model, **options)
    torch.manual_seed(1)
    assert torch.equal(speculate(model, **options), first) and not torch.equal(*unseeded)


class EveryThird(transformers.LogitsProcessor):
    """Keeps state, as a grammar does: every third call forces the token 5."""

    def __init__(self):
        self.calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        return scores if self.calls % 3 else scores + 100 * (torch.arange(scores.shape[1]) == 5)


class SecondEight(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores):
        return (input_ids == 8).sum(1) >= 2


SETTINGS = {
    "penalties": lambda: {"repetition_penalty": 1.6, "no_repeat_ngram_size": 3},
    "guidance": lambda: {"guidance_scale": 3.0, "repetition_penalty": 1.3},
    "a negative prompt": lambda: {
        "guidance_scale": 2.0,
        "negative_prompt_ids": torch.tensor([[0, 4], [6, 7]]),
        "negative_prompt_attention_mask": torch.tensor([[0, 1], [1, 1]]),
    },
    "masks": lambda: {
        "suppress_tokens": [1, 2],
        "bad_words_ids": [[3, 3]],
        "forced_eos_token_id": 4,
    },
    "allowed tokens": lambda: {"prefix_allowed_tokens_fn": lambda b, ids: [len(ids) % 5, 7 + b]},
    "state": lambda: {"logits_processor": [EveryThird()]},
    "a criterion": lambda: {"stopping_criteria": [SecondEight()], "repetition_penalty": 3.0},
    "a static cache": lambda: {"cache_implementation": "static"},
    "one token": lambda: {"max_new_tokens": 1},
}


@pytest.mark.parametrize("name", SETTINGS)
def test_settings_are_honored(name):
    model, inputs = qwen()
    options = inputs | {"max_new_tokens": 20, "do_sample": False}
    theirs = model.generate(**options | SETTINGS[name]())
    assert torch.equal(speculate(model, nodes=6, **options | SETTINGS[name]()), theirs)
    assert name == "a static cache" or not torch.equal(model.generate(**options), theirs)


def cache_of(output):
    (cache,) = (value for value in output.values() if isinstance(value, transformers.Cache))
    return [layer.keys for layer in cache.layers]


def test_sequences_end_early_and_leave_the_same_cache():
    model, inputs = qwen()
    lengths = set()
    for end in range(1, 12):
        options = inputs | {"max_new_tokens": 16, "eos_token_id": [end, end % 11 + 1]}
        options |= {"min_new_tokens": 3, "repetition_penalty": 3.0, "return_dict_in_generate": True}
        theirs = model.generate(**options)
        ours = speculate(model, **options)
        assert torch.equal(ours.sequences, theirs.sequences)
        torch.testing.assert_close(cache_of(ours), cache_of(theirs), atol=1e-4, rtol=0)
        lengths.add(ours.sequences.shape[1])
    assert len(lengths) > 2


def test_a_cache_that_goes_on_without_drafts_keeps_only_its_window():
    model, inputs = sliding_qwen()
    options = {"max_new_tokens": 10, "return_dict_in_generate": True}
    caches = []
    for first in (model.generate(**inputs, **options), speculate(model, **inputs, **options)):
        name = next(key for key in first if isinstance(first[key], transformers.Cache))
        mask = torch.cat([inputs["attention_mask"], torch.ones(2, 10, dtype=torch.int64)], 1)
        known = {"attention_mask": mask, name: first[name]}
        caches.append(cache_of(model.generate(first.sequences, **known, **options)))
    torch.testing.assert_close(*caches, atol=1e-4, rtol=0)


def test_top_p_cuts_the_tied_tokens_that_generate_cuts():
    """Logits in bf16 often tie at the cut, and there `verify` would keep them all."""
    model, inputs = qwen()
    model.lm_head.weight.data.zero_()
    options = inputs | {"max_new_tokens": 60, "do_sample": True, "top_p": 0.3, "temperature": 0.7}
    theirs = model.generate(**options)[:, 5:]
    assert torch.equal(speculate(model, **options)[:, 5:].unique(), theirs.unique())


def test_top_p_shapes_the_drafts_too():
    model, inputs = qwen()
    row = torch.arange(12.0) / 4
    model.lm_head.register_forward_hook(lambda _, __, logits: row.expand_as(logits))
    options = inputs | {"max_new_tokens": 60, "do_sample": True, "top_p": 0.3, "temperature": 4.0}
    plain = speculate(model, nodes=1, seed=0, **options)
    passes = counted(model)
    assert torch.equal(speculate(model, seed=0, **options), plain) and len(passes) < 20


def test_a_prompt_of_embeddings():
    model, _ = qwen()
    options = {"inputs_embeds": torch.randn(2, 3, 32), "max_new_tokens": 12}
    assert torch.equal(speculate(model, **options), model.generate(**options))


def enumerate_sequences(model, prompt, length, settings):
    """The probability of each continuation, from the scores of the model's own `generate`."""
    sequences = torch.tensor(list(itertools.product(range(3), repeat=length)))

    class Dictate(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores):
            input_ids[:, -1] = sequences[:, input_ids.shape[1] - prompt.shape[1] - 1]
            return torch.zeros(len(input_ids), dtype=torch.bool)

    recording = {"output_scores": True, "return_dict_in_generate": True}
    ids = prompt.repeat(len(sequences), 1)
    out = model.generate(ids, stopping_criteria=[Dictate()], **settings, **recording)
    p = torch.stack(out.scores, 1).double().softmax(2)
    return p.gather(2, sequences[..., None]).prod(1)[:, 0]


@pytest.mark.parametrize(
    ("rule", "filters"),
    [
        (lk.Exact(), {"temperature": 2.5, "top_p": 0.8, "guidance_scale": 1.5}),
        (lk.BoundedTV(torch.tensor([[1], [2], [0]]), 0.0), {"temperature": 2.0, "min_p": 0.3}),
    ],
    ids=["recall", "jacobi"],
)
def test_samples_follow_the_enumerated_distribution(rule, filters):
    model, _ = qwen(3, num_hidden_layers=1, pad_token_id=None)
    prompt = torch.tensor([[1, 2]])
    settings = filters | {"max_new_tokens": 4, "do_sample": True, "repetition_penalty": 1.5}
    expected = enumerate_sequences(model, prompt, 4, settings)
    # A large batch advances a token at a time, and small ones take whole chains.
    batches = [3000] + [3] * 70
    draws = [speculate(model, inputs=prompt.repeat(n, 1), rule=rule, **settings) for n in batches]
    for tokens in (draws[0], torch.cat(draws[1:])):
        counts = (tokens[:, 2:] @ torch.tensor([27, 9, 3, 1])).bincount(minlength=81)
        assert not counts[expected == 0].any()
        common = expected * len(tokens) >= 4
        observed, wanted = (
            torch.cat([x[common], x[~common].sum()[None] + 1])
            for x in (counts, expected * len(tokens))
        )
        assert stats.chisquare(observed, wanted).pvalue > 1e-3


def test_a_relaxed_rule_takes_fewer_passes_and_no_masked_token():
    model, inputs = qwen()
    neighbors = lk.proximity_table(torch.randn(12, 3), 11)
    options = inputs | {
        "max_new_tokens": 60,
        "do_sample": True,
        "suppress_tokens": [1, 2],
        "seed": 0,
    }
    speculate(model, **options)
    passes = counted(model)
    speculate(model, rule=lk.BoundedTV(neighbors, 0.0), **options)
    exact = len(passes)
    tokens = speculate(model, rule=lk.BoundedTV(neighbors, 0.9), **options)[:, 5:]
    assert len(passes) - exact < exact and not ((tokens == 1) | (tokens == 2)).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"num_beams": 2}, "num_beams=2"),
        ({"use_cache": False}, "use_cache=False"),
        ({"prompt_lookup_num_tokens": 3}, "assisted_generation"),
        ({"return_dict_in_generate": True, "output_hidden_states": True}, "output_hidden_states"),
        ({"rule": lk.Lantern(torch.tensor([[1], [0]]), 0.1)}, "Lantern"),
    ],
)
def test_what_it_cannot_honor_is_refused_by_name(options, message):
    model, _ = qwen()
    with pytest.raises(ValueError, match=message):
        speculate(model, inputs=IDS[:1], max_new_tokens=8, **options)


def test_a_rotation_that_follows_the_length_is_refused_where_it_would_change():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model, inputs = qwen(max_position_embeddings=12, rope_parameters=rope)
    options = inputs | {"max_new_tokens": 8}
    assert torch.equal(speculate(model, **options), model.generate(**options))
    with pytest.raises(ValueError, match="dynamic rope scaling past 12"):
        speculate(model, max_new_tokens=9, **inputs)


def test_a_cache_that_cannot_roll_back_is_refused(monkeypatch):
    model, inputs = qwen()
    monkeypatch.setattr(transformers.DynamicLayer, "is_croppable", False)
    with pytest.raises(ValueError, match="roll back, and this DynamicCache cannot"):
        speculate(model, max_new_tokens=8, **inputs)


@pytest.mark.parametrize("fault", ["one position for all", "forgets nothing"])
def test_the_first_use_audits_the_model(fault, monkeypatch):
    model, _ = qwen()

    def one_position(module, args, kwargs):
        positions = kwargs["position_ids"]
        if positions[0, 0]:  # past the prompt
            kwargs["position_ids"] = positions[:, :1].expand_as(positions)

    if fault == "one position for all":
        model.register_forward_pre_hook(one_position, with_kwargs=True)
    else:
        monkeypatch.setattr(transformers.DynamicLayer, "crop", lambda *_: None)
    with pytest.raises(ValueError, match="cannot run this Qwen2ForCausalLM"):
        speculate(model, inputs=IDS[:1], max_new_tokens=8)


def test_real_weights():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except OSError as error:
        pytest.skip(f"the hub did not serve {name}: {error}")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    questions = ["What is the capital of France? Answer in one word.", "Count to ten."]
    chats = [[{"role": "user", "content": question}] for question in questions]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt", return_dict=True
    )
    options = dict(inputs) | {"max_new_tokens": 12, "repetition_penalty": 1.1, "do_sample": False}
    theirs = model.generate(**options)
    assert torch.equal(speculate(model, nodes=3, **options), theirs)
    assert "Paris" in tokenizer.decode(theirs[0]) and theirs[0, -2] == tokenizer.eos_token_id
