"""Anole, Lumina-mGPT, Janus-Pro and Emu3, against transformers' own generation."""

import json
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import lantern_decode as ld
import lantern_kernels as lk
from lantern_decode.method import DRAFTS
from lantern_decode.models import eagle
from lantern_decode.models.base import Context
from lantern_decode.models.eagle import save_drafter
from lantern_decode.models.loading import outline_model
from support import families
from support.families import CODES
from support.models import drafter_for, logits_without_a_cache, step_without_a_host
from support.upstream import seeded

PROMPTS, CFG = ["a red fox in the snow", "snow"], 3.0
# What the first release gave for these models. Its run folders identify one by `class` and `bits`.
RELEASED = json.loads((Path(__file__).parents[1] / "data/families-0.1.json").read_text())


def janus_tokens(theirs, tokenizer, _):
    texts = [f"<|User|>: {prompt}\n\n<|Assistant|>:<begin_of_image>" for prompt in PROMPTS]
    inputs = tokenizer(texts, padding=True, return_tensors="pt")
    options = {"guidance_scale": CFG, "do_sample": False}
    return families.janus_generate(
        theirs, inputs.input_ids, inputs.attention_mask, **options
    ).tolist()


def emu3_tokens(theirs, tokenizer, _):
    mapping, found = theirs.model.vocabulary_mapping, []
    end = tokenizer.convert_tokens_to_ids(["<|extra_201|>", "<|image end|>", "</s>"])
    allowed = ([mapping.image_tokens] * 3 + [[mapping.eol_token_id]]) * 3 + [
        [token] for token in end
    ]
    for prompt in PROMPTS:
        ids, null = (
            tokenizer(f"{text}<|image start|>3*3<|image token|>", return_tensors="pt").input_ids
            for text in (prompt, "")
        )
        start = ids.shape[1]
        out = theirs.generate(
            ids, negative_prompt_ids=null, guidance_scale=CFG, do_sample=False, max_new_tokens=15,
            prefix_allowed_tokens_fn=lambda _, row, start=start: allowed[len(row) - start],
        )  # fmt: skip
        found.append(out[0, start:].tolist())
    return found


def chameleon_tokens(theirs, tokenizer, family):
    """transformers masks image logits here, so this is a plain uncached loop over its backbone."""
    token, codes, found = theirs.config.vocabulary_map, list(range(4, 4 + CODES)), []
    opening, allowed = [token["<racm3:break>"]], [codes] * 9
    if family == "lumina":
        opening += [token["<reserved08802>"]] * 2
        allowed = ([codes] * 4 + [[token["<reserved08799>"]]]) * 4 + [[token["<eoss>"]]]
    for prompt in PROMPTS:
        if family == "lumina":
            prompt = f"Generate an image of 64x64 according to the following prompt:\n{prompt}"
        cond = [*tokenizer(prompt).input_ids, token["<reserved08706>"], *opening]
        null, image = opening if family == "lumina" else [0, *opening], []
        for choices in allowed:
            c, u = (
                theirs.lm_head(theirs.model(torch.tensor([ids + image])).last_hidden_state[0, -1])
                for ids in (cond, null)
            )
            image.append(choices[(u + CFG * (c - u))[choices].argmax()])
        found.append(image)
    return found


@pytest.fixture(scope="module", params=["anole", "lumina", "janus", "emu3"])
def family(request, tmp_path_factory):
    name, folder = request.param, tmp_path_factory.mktemp(request.param)
    theirs, options = families.save(name, folder)
    greedy = {"janus": janus_tokens, "emu3": emu3_tokens}.get(name, chameleon_tokens)
    with torch.no_grad():
        expected = greedy(theirs, transformers.AutoTokenizer.from_pretrained(folder), name)
    ours = ld.load_model(folder, dtype=torch.float32, **options)
    return SimpleNamespace(
        name=name, folder=folder, options=options, theirs=theirs, ours=ours, expected=expected
    )


def size(draft):
    """A fixed one, for the drafts that would time a few."""
    return {"nodes": 8} if draft in ("recall", "corrected") else {}


def own_ids(model, results):
    return [model.ids[r.tokens].tolist() if hasattr(model, "ids") else r.tokens for r in results]


def text_model(theirs):
    parts = theirs.model
    return getattr(parts, "language_model", None) or getattr(parts, "text_model", parts)


def assert_same_states(ours, theirs):
    """A padded batch, against each row alone in transformers' own layers."""
    prefix, tokens = ours.condition(PROMPTS), torch.arange(20, device=ours.device).view(4, 5) % 16
    inputs = torch.cat([prefix.embeds, ours.embed(tokens)], 1).cpu()
    for x, start, found in zip(inputs, prefix.start, ours.states(prefix, tokens), strict=True):
        expected = text_model(theirs)(inputs_embeds=x[None, start:]).last_hidden_state[0]
        torch.testing.assert_close(found[start:].cpu(), expected, atol=2e-5, rtol=0)


def test_states_equal_transformers(family):
    assert_same_states(family.ours, family.theirs)


def test_a_trees_states_equal_each_paths(family):
    model, paths = family.ours, [[0], [0, 1], [0, 2], [0, 1, 3], [0, 2, 4]]
    prefix, shape = model.condition(PROMPTS), model.shape
    tokens, slots = torch.arange(20, device=model.device).view(4, 5) % 16, prefix.embeds.shape[1]
    cache = prefix.embeds.new_zeros(shape.layers, 2, 4, shape.kv_heads, slots + 5, shape.head_dim)
    context = Context(prefix.start, prefix.shift, cache)
    model(prefix.embeds, context)
    tree, root = lk.Tree([-1, 0, 0, 1, 2]).to(model.device), torch.full_like(prefix.start, slots)
    found = model(model.embed(tokens), context._replace(tree=tree, root=root))
    expected = torch.stack([model.states(prefix, tokens[:, path])[:, -1] for path in paths], 1)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("anole", {"swin_norm": True}),
        ("anole", {"attention_bias": True, "rms_norm_eps": 0.1}),
        ("anole", {"rope_parameters": {"rope_type": "linear", "rope_theta": 50.0, "factor": 2.0}}),
        ("janus", {"mlp_bias": True, "head_dim": 12, "num_key_value_heads": 1}),
        ("janus", {"rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}}),
    ],
)
def test_unusual_configs(name, changes, tmp_path):
    theirs, options = families.save(name, tmp_path, **changes)
    assert_same_states(ld.load_model(tmp_path, dtype=torch.float32, **options), theirs)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("anole", {"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ("janus", {"model_type": "qwen2"}, "model_type is 'qwen2'"),
        ("janus", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("emu3", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0}}, "is 'dynamic'"),
    ],
    indirect=["family"],
)
def test_a_config_that_the_block_cannot_express(family, changes, message, tmp_path):
    folder = shutil.copytree(family.folder, tmp_path / family.name)
    config = json.loads((folder / "config.json").read_text())
    config.get("text_config", config).update(changes)
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match=message):
        ld.load_model(folder, **family.options)


def test_parameters_are_the_first_releases(family):
    buffers = {"output.weight", *dict(family.ours.named_buffers())}  # as they were in that release
    weights = [weight for name, weight in family.ours.state_dict().items() if name not in buffers]
    if family.ours.needs_vq:  # it also held Chameleon's own tokenizer, which never runs
        assert not hasattr(family.ours, "vqmodel")
        weights += family.theirs.model.vqmodel.parameters()
    assert [RELEASED[family.name][key] for key in ("class", "values", "bits")] == [
        type(family.ours).__name__,
        sum(weight.numel() for weight in weights),
        sum(int(weight.bfloat16().view(torch.int16).sum()) for weight in weights),
    ]


@pytest.mark.parametrize("draft", ["none", "jacobi"])
def test_seeded_tokens_are_the_first_releases(family, draft):
    nodes = 1 if draft == "none" else 33  # its plain decoding shared no noise
    results = ld.Decoder(family.ours, draft="jacobi", nodes=nodes).generate(PROMPTS, seed=7)
    assert [result.tokens for result in results] == RELEASED[family.name][draft]


def test_a_negative_prompt_takes_the_null_prompts_row(family):
    def rows(prefix):
        pairs = zip(prefix.embeds, prefix.start, prefix.origin, strict=True)
        return [(embeds[start:].tolist(), int(origin)) for embeds, start, origin in pairs]

    fox, snow, _, null = rows(family.ours.condition(PROMPTS))
    found = family.ours.condition(["snow"] * 3, [PROMPTS[0], None, " "])
    assert rows(found) == [snow] * 3 + [fox, null, null]


def test_guidance_steers_away_from_a_negative_prompt(family):
    decoder = ld.Decoder(family.ours, temperature=0, nodes=4)
    requests = [
        ld.Request("snow", negative_prompt=PROMPTS[0], cfg_scale=0),  # the negative prompt alone
        ld.Request(PROMPTS[0], cfg_scale=1),
        ld.Request("snow", cfg_scale=0),
    ]
    negative, plain, null = (result.tokens for result in decoder.generate(requests))
    assert negative == plain != null


@pytest.mark.parametrize("draft", ["jacobi", "recall", "corrected"])
def test_a_prefix_is_completed(family, draft):
    model = family.ours
    decoder = ld.Decoder(
        model, drafter_for(model), draft=draft, nodes=4, cfg_scale=CFG, temperature=0
    )
    ids = model.ids.tolist() if hasattr(model, "ids") else list(range(CODES))
    tokens = [ids.index(token) for token in family.expected[0]]
    lengths = (model.grid, model.grid + 1, model.length - 1)  # around a row's end, and the last
    results = decoder.generate([ld.Request(PROMPTS[0], prefix=tokens[:n]) for n in lengths])
    assert [result.tokens for result in results] == [tokens] * 3


@pytest.mark.parametrize("draft", DRAFTS)
def test_greedy_equals_transformers(family, draft):
    decoder = ld.Decoder(
        family.ours,
        drafter_for(family.ours),
        draft=draft,
        cfg_scale=CFG,
        temperature=0,
        **size(draft),
    )
    assert own_ids(family.ours, decoder.generate(PROMPTS)) == family.expected
    assert family.expected[0] != family.expected[1] and len(set(family.expected[0])) > 3


@pytest.mark.parametrize("draft", [draft for draft in DRAFTS if draft != "none"])
@pytest.mark.filterwarnings("ignore:.*lantern rule distorts")
def test_sampling_keeps_the_forced_tokens(family, draft):
    model, relaxed = family.ours, draft != "recall"
    rule = lk.Lantern(lk.proximity_table(model.codebook(), CODES - 1), 1.0) if relaxed else None
    decoder = ld.Decoder(model, drafter_for(model), draft=draft, rule=rule, **size(draft))
    results = decoder.generate(PROMPTS * 3)
    assert any(result.relaxed for result in results) == relaxed
    rows = {"lumina": ([0] * 4 + [1]) * 4 + [2], "emu3": [0, 0, 0, 1] * 3 + [2, 3, 4]}
    for result in results:
        assert [max(0, token + 1 - CODES) for token in result.tokens] == rows.get(
            family.name, [0] * 9
        )
        assert result.image.size == (2 * model.grid, 2 * model.grid) == model.image_size()


def test_pixels_and_back(family):
    model = family.ours
    tokens = model.encode(torch.rand(2, 3, *model.image_size()) * 2 - 1)
    assert tokens.shape == (2, model.length)
    if family.name == "janus":
        expected = family.theirs.decode_image_tokens(tokens.cpu()).permute(0, 3, 1, 2)
    elif family.name == "emu3":
        expected = family.theirs.model.decode_image_tokens(model.ids[tokens].cpu(), 3, 3)
    else:
        expected = model.vq.decode(tokens[tokens < CODES].view(2, -1))
    torch.testing.assert_close(model.decode(tokens).cpu(), expected.cpu(), atol=1e-2, rtol=1e-2)


def test_train_then_generate(family, lantern, tmp_path):
    flags = [
        "--model",
        family.folder,
        *(x for k, v in family.options.items() for x in (f"--{k}", v)),
    ]
    flags += ["--prompt", *PROMPTS]
    lantern("train-drafter", *flags, "--samples", 8, "--epochs", 1, "--out", tmp_path / "drafter")
    lantern("generate", *flags, "--drafter", tmp_path / "drafter", "--out", tmp_path / "out")
    lines = (tmp_path / "out/results.jsonl").read_text().splitlines()
    assert [json.loads(line)["prompt"] for line in lines] == PROMPTS
    with Image.open(tmp_path / "out/00001.png") as image:
        assert image.size == family.ours.image_size()


def test_an_outline_describes_the_model(family):
    outline = outline_model(family.folder, **family.options)
    assert {weight.device.type for weight in outline.parameters()} == {"meta"}
    for name in ("shape", "grid", "length", "row", "codes", "vocabulary", "cfg_scale", "needs_vq"):
        assert getattr(outline, name) == getattr(family.ours, name)


def test_int16_is_close_to_fp32_under_any_default_dtype(family):
    torch.set_default_dtype(torch.bfloat16)
    try:
        model = ld.load_model(family.folder, device="cpu", dtype=torch.int16, **family.options)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(model.rotary.rates, family.ours.rotary.rates.cpu())
    tokens = torch.arange(4).view(2, 2)
    found = logits_without_a_cache(model, PROMPTS, tokens, 1)
    expected = logits_without_a_cache(family.ours, PROMPTS, tokens.to(family.ours.device), 1)
    torch.testing.assert_close(found, expected.cpu(), atol=5e-3, rtol=0)


def test_a_prompt_that_cannot_be_read_fails_alone(family):
    prompts = ["snow", "a \ud83d fox", "a " * 9300, "a fox"]
    results = ld.Decoder(family.ours, draft="none").stream(prompts)
    errors = {result.prompt: result.error for result in results}
    assert errors["snow"] is errors["a fox"] is None
    assert "lone surrogate" in str(errors[prompts[1]])
    assert "positions leave" in str(errors[prompts[2]])


def test_a_prompt_and_its_image_may_fill_the_positions(tmp_path):
    families.save("janus", tmp_path, max_position_embeddings=64)
    model = outline_model(tmp_path)
    model.check("a " * 50)  # with 6 tokens of the template, and 8 of the image's 9
    with pytest.raises(ValueError, match="takes 57 tokens, .* 64 positions leave 56"):
        model.check("a " * 51)


@pytest.mark.parametrize("family", ["janus"], indirect=True)
def test_a_tokenizer_folder_gives_its_own_ids(family, tmp_path):
    """Janus's tokenizer works on bytes, and names a class that would take its spaces away."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    letters = [x for x in alphabet if x in "adeforxĠĊ:"]
    specials = ["<s>", "<pad>", "</s>", "<|User|>", "<|Assistant|>", "<begin_of_image>"]
    core = tokenizers.Tokenizer(
        tokenizers.models.BPE({x: i for i, x in enumerate(specials + letters)}, [])
    )
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.add_special_tokens(specials)
    core.save(str(tmp_path / "tokenizer.json"))
    config = {"tokenizer_class": "LlamaTokenizerFast", "bos_token": "<s>", "pad_token": "<pad>"}
    config["extra_special_tokens"] = {"boi_token": specials[-1]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    model = outline_model(family.folder, tokenizer=tmp_path)
    expected = [0, *core.encode("<|User|>: a red fox\n\n<|Assistant|>:<begin_of_image>").ids]
    assert expected.count(core.token_to_id("Ġ")) == 3
    assert model.prompt_ids("a red fox")[0] == model.prompt_ids(" a red fox \n")[0] == expected
    model.strips_prompts = False
    assert len(model.prompt_ids("a red fox ")[0]) == len(expected) + 1


@pytest.mark.parametrize("family", ["janus", "emu3"], indirect=True)
def test_another_familys_tokenizer_is_refused(family, tmp_path):
    families.save_tokenizer(tmp_path, ["<s>", "<pad>", "</s>"], [])
    with pytest.raises(ValueError, match="no boi_token, so it is not .* --tokenizer"):
        outline_model(family.folder, tokenizer=tmp_path)


def test_options_for_llamagen(family):
    with pytest.warns(UserWarning, match="text_encoder has no effect"):
        outline_model(family.folder, **family.options, text_encoder="t5")
    with pytest.raises(ValueError, match="has 4 heads, not 64"):
        outline_model(family.folder, **family.options, heads=64)


def test_damaged_folders(family, tmp_path):
    folder = shutil.copytree(family.folder, tmp_path / family.name)
    weights = load_file(folder / "model.safetensors")
    save_file({k: v for k, v in weights.items() if "layers.1.mlp.up" not in k}, folder / "new")
    (folder / "new").replace(folder / "model.safetensors")
    with pytest.raises(ValueError, match="up_proj.weight is missing"):
        ld.load_model(folder, **family.options)
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(ValueError, match="cannot load"):
        ld.load_model(folder, **family.options)


def test_a_fine_tune_with_compiled_layers_and_no_tokenizer(family, tmp_path):
    folder = shutil.copytree(
        family.folder, tmp_path / family.name, ignore=shutil.ignore_patterns("token*", "model*")
    )
    weights = load_file(family.folder / "model.safetensors")
    weights = {re.sub(r"(layers\.\d+\.)", r"\1_orig_mod.", k): v for k, v in weights.items()}
    save_file(weights, folder / "model.safetensors")
    with pytest.raises(ValueError, match="no tokenizer files .tokenizer.json.* --tokenizer$"):
        ld.load_model(folder, **family.options)
    model = ld.load_model(folder, tokenizer=family.folder, dtype=torch.float32, **family.options)
    torch.testing.assert_close(model.state_dict(), family.ours.state_dict(), atol=0, rtol=0)
    assert model.prompt_ids(PROMPTS[0]) == family.ours.prompt_ids(PROMPTS[0])


@pytest.mark.parametrize("family", ["janus", "emu3"], indirect=True)
def test_a_pixel_decoder_with_nan_is_refused(family, tmp_path):
    folder = shutil.copytree(family.folder, tmp_path / family.name)
    weights = load_file(family.folder / "model.safetensors")
    key = next(key for key in weights if key.endswith("decoder.conv_out.bias"))
    save_file(weights | {key: weights[key] * torch.nan}, folder / "model.safetensors")
    with pytest.raises(ValueError, match="decoder.conv_out.bias holds NaN"):
        ld.load_model(folder, **family.options)


@pytest.mark.parametrize("family", ["lumina"], indirect=True)
def test_luminas_head_norms_have_a_row_for_each_shard(family, tmp_path):
    def shard(path):  # the first two heads share one row, and the last two another
        weights, rows = load_file(path), torch.arange(2.0)[:, None].repeat(1, 8)
        shared = {key: rows.clone() for key in weights if "q_norm" in key or "k_norm" in key}
        save_file(weights | shared, tmp_path / "new", {"format": "pt"})
        (tmp_path / "new").replace(path)

    folder = shutil.copytree(family.folder, tmp_path / "Lumina-mGPT")
    save_drafter(drafter_for(family.ours, head_norm=True), tmp_path, torch.float32)
    shard(folder / "model.safetensors")
    shard(tmp_path / "model.safetensors")
    model = ld.load_model(folder, **family.options)
    for layer in (*model.layers, *ld.load_drafter(tmp_path, model).layers):
        for weight in (*layer.q_norm.parameters(), *layer.k_norm.parameters()):
            assert weight[:, 0].tolist() == [0, 0, 1, 1]


def test_only_chameleons_drafters_read_the_prompt(family):
    def read_ids(ids, states, rotary, context):
        assert torch.equal(context.start, prefix.start)
        return ids

    model = family.ours
    prefix = model.condition(PROMPTS)
    tokens = torch.arange(model.vocabulary, device=model.device).repeat(4, 1)
    ids = eagle.read_sequence(read_ids, model, prefix, tokens, None)
    prompt, image = ids.tensor_split([-model.vocabulary], 1)
    table = eagle.drafter_embedding(model)
    assert torch.equal(table[image], model.embed(tokens))
    if family.name in ("anole", "lumina"):  # as LANTERN's do
        assert torch.equal(table[prompt], prefix.embeds[:, 1:])
    else:
        assert not prompt.any()


@pytest.mark.parametrize("family", ["janus"], indirect=True)
def test_janus_quantises_on_the_unit_sphere(family):
    model, vq = family.ours, family.theirs.model.vqmodel
    codes = F.normalize(vq.quantize.embedding.weight)
    torch.testing.assert_close(model.codebook().cpu(), codes)
    pixels = seeded("pixels", (2, 3, 6, 6)) * 6
    latents = F.normalize(vq.quant_conv(vq.encoder(pixels))).flatten(2).mT
    assert torch.equal(model.encode(pixels).cpu(), torch.cdist(latents, codes).argmin(-1))


@pytest.mark.parametrize("family", ["anole"], indirect=True)
@torch.no_grad()
def test_anoles_drafter_is_a_chameleon_layer(family, tmp_path):
    model, backbone = family.ours, family.theirs.model
    save_drafter(drafter_for(model), tmp_path, torch.float32)
    weights = load_file(tmp_path / "model.safetensors")
    weights |= {f"layers.0.{key}": value for key, value in backbone.layers[0].state_dict().items()}
    (tmp_path / "model.safetensors").unlink()
    torch.save(weights, tmp_path / "pytorch_model.bin")
    (tmp_path / "config.json").write_text('{"model_type": "chameleon", "rms_norm_eps": 1e-5}')
    ids, states, positions = (
        torch.randint(4, 20, (1, 6)),
        torch.randn(1, 6, 32),
        torch.arange(6)[None],
    )
    x = (
        torch.cat([weights["embed_tokens.weight"][ids], states], 2) @ weights["fc.weight"].T
        + weights["fc.bias"]
    )
    expected = backbone.layers[0](x, position_embeddings=backbone.rotary_emb(x, positions))[0]
    ids, states, zero = (tensor.to(model.device) for tensor in (ids, states, positions[0, :1]))
    found = ld.load_drafter(tmp_path, model)(ids, states, model.rotary, Context(zero, zero))
    torch.testing.assert_close(found.cpu(), expected, atol=1e-4, rtol=1e-4)


def test_a_step_never_touches_the_host(family):
    assert step_without_a_host(family.ours, "jacobi") == {"meta"}
