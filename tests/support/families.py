"""Small random models of the real transformers classes, saved as they would be published."""

import inspect

import tokenizers
import torch
import transformers

from .models import small_vq
from .upstream import seeded

CODES = 16
WORDS = "a red fox in the snow Generate an image of according to following prompt".split()  # noqa: SIM905
TEXT = {
    "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4,
    "initializer_range": 0.3,
}  # fmt: skip
VQ = {"base_channels": 32, "channel_multiplier": [1, 1], "num_res_blocks": 1, "embed_dim": 4}


def save_tokenizer(folder, specials, others, **named):
    """Words and punctuation. `specials` come first, then `others`. Returns the vocabulary."""
    names = dict.fromkeys([*specials, *others, *WORDS, "*", ":", "3", "?"])
    vocabulary = {name: i for i, name in enumerate(names)}
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="?"))
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    core.add_special_tokens(specials)
    core.post_processor = tokenizers.processors.TemplateProcessing(
        "<s> $A", special_tokens=[("<s>", 0)]
    )
    usual = {"bos_token": "<s>", "pad_token": "<pad>", "eos_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, extra_special_tokens=named, padding_side="left", **usual
    )
    tokenizer.save_pretrained(folder)
    return vocabulary


def janus(folder, text=TEXT, codes=CODES, grid=3):
    specials = ["<s>", "<pad>", "</s>", "<|User|>", "<|Assistant|>", "<begin_of_image>"]
    vocabulary = save_tokenizer(folder, specials, [], boi_token=specials[-1])
    width = text["hidden_size"]
    vision = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "image_size": 16}
    vq = {"num_embeddings": codes, "latent_channels": 32, "initializer_range": 0.3}
    config = transformers.JanusConfig(
        text_config={"model_type": "llama", "vocab_size": len(vocabulary)} | text,
        vision_config=vision | {"projection_dim": width, "num_image_tokens": grid**2},
        vq_config=VQ | vq | {"projection_dim": width, "image_token_embed_dim": width},
        initializer_range=text.get("initializer_range", 0.02),
    )
    config.vision_config.image_size, config.vq_config.num_patches = 16 * grid, grid
    model = transformers.JanusForConditionalGeneration(config)
    model.generation_config.update(bos_token_id=0, pad_token_id=1)
    model.generation_config.generation_kwargs = {"boi_token_id": 5}
    return model


def emu3(folder, text=TEXT):
    named = {
        "boi_token": "<|image start|>", "image_wrapper_token": "<|image token|>",
        "eof_token": "<|extra_201|>", "eoi_token": "<|image end|>",
    }  # fmt: skip
    codes = [f"<|visual token {code:06}|>" for code in reversed(range(CODES))]
    specials = ["<s>", "<pad>", "</s>", *named.values(), "<|extra_200|>", "<image>"]
    vocabulary = save_tokenizer(folder, specials, codes, **named)
    ids = {"vocab_size": len(vocabulary), "bos_token_id": 0, "pad_token_id": 1, "eos_token_id": 2}
    config = transformers.Emu3Config(
        text_config=text | ids | {"num_key_value_heads": 2},
        vq_config=VQ | {"codebook_size": CODES, "hidden_size": 32, "attn_resolutions": []},
        vocabulary_map=vocabulary,
    )
    return transformers.Emu3ForConditionalGeneration(config)


def chameleon(folder, text=TEXT):
    codes = [
        "IMGIMG" + "".join("ABCDEFGHIJ"[int(d)] for d in str(code)) + "Z" for code in range(CODES)
    ]
    sizes = (8802, 8816, 8824, 8832)  # Lumina's, for grids of 4, 32, 48 and 64
    marks = ["<eoss>", "<racm3:break>", *(f"<reserved0{n}>" for n in (8706, 8799, *sizes))]
    vocabulary = save_tokenizer(folder, ["<s>", "<pad>", "</s>", "<image>"], codes + marks)
    config = transformers.ChameleonConfig(
        **text,
        num_key_value_heads=4,
        vocab_size=len(vocabulary),
        vocabulary_map=vocabulary,
        vq_config=VQ | {"num_embeddings": CODES, "latent_channels": 32},
    )
    return transformers.ChameleonForConditionalGeneration(config)


def _reseed(module):
    """Gives it weights that no library's version changes."""
    for name, weight in module.named_parameters():
        weight.data = seeded(name, weight.shape)
    return module.eval().requires_grad_(False)


def save(family, folder, **changes):
    """Returns transformers' model, with `changes` to its config, and `load_model`'s arguments."""
    build = {"janus": janus, "emu3": emu3}.get(family, chameleon)
    model = _reseed(build(folder, TEXT | changes))
    for name, weight in model.named_parameters():
        if family == "lumina" and ("q_norm" in name or "k_norm" in name):
            weight[1:] = weight[0]  # the same for every head, as Lumina stores them
    model.save_pretrained(folder)
    options = {"grid": 4 if family == "lumina" else 3}
    if family in ("anole", "lumina"):
        options["family"] = family
        options["vq"] = folder / "vqgan.ckpt"
        torch.save({"state_dict": _reseed(small_vq(CODES)).state_dict()}, options["vq"])
    return model, options


def janus_generate(model, ids, mask, **options):
    """Its own image generation, given a cache because transformers 5.17 fails to make one."""
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    options[name] = transformers.DynamicCache()
    return model.generate(ids, mask, generation_mode="image", **options)
