"""Tiny random image encoders for a sweep's metrics. Each is saved, and its path returned."""

import torch
import transformers

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
SIZE = {"size": {"shortest_edge": 8}, "crop_size": {"height": 8, "width": 8}}


def dino(folder):
    torch.manual_seed(0)
    config = transformers.Dinov2Config(**TINY, image_size=8, patch_size=4, initializer_range=1.0)
    transformers.Dinov2Model(config).save_pretrained(folder / "dino")
    transformers.BitImageProcessor(**SIZE).save_pretrained(folder / "dino")
    return str(folder / "dino")


def clip(folder):
    torch.manual_seed(0)
    letters = [c + end for c in "abcdefgh" for end in ("", "</w>")]
    vocabulary = {word: i for i, word in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    text = TINY | {"vocab_size": 18, "bos_token_id": 16, "eos_token_id": 17, "pad_token_id": 17}
    config = transformers.CLIPConfig(
        text_config=text, vision_config=TINY | {"image_size": 8, "patch_size": 4}, projection_dim=2
    )
    transformers.CLIPModel(config).save_pretrained(folder / "clip")
    tokenizer = transformers.CLIPTokenizer(vocab=vocabulary, merges=[])
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(**SIZE), tokenizer)
    processor.save_pretrained(folder / "clip")
    return str(folder / "clip")
