"""The settings that identify a run's model and sampling. `io.runs` has the rule."""

from argparse import Namespace

from ..io import fingerprints, runs
from ..io.runs import Settings
from ..models.base import ImageModel


def text_encoder(model: ImageModel) -> str | None:
    return getattr(getattr(model, "captions", None), "name", None)


def of_model(args: Namespace, model: ImageModel, *, pixels: bool = True) -> Settings:
    encoder, tokenizer = text_encoder(model), getattr(model, "tokenizer", None)
    return {
        "model": fingerprints.of_checkpoint(args.model),
        "vq": fingerprints.of_checkpoint(args.vq) if pixels and args.vq else None,
        "text_encoder": encoder and fingerprints.of_checkpoint(encoder),
        "tokenizer": tokenizer and runs.digest(sorted(tokenizer.get_vocab().items())),
        "family": type(model).__name__,
        "grid": model.grid,
        "heads": model.shape.heads,
        "dtype": str(model.dtype).removeprefix("torch."),
    }


def of_sampling(sampling: Settings, model: ImageModel) -> Settings:
    filters = sampling["temperature"] > 0
    top_k, top_p = sampling["top_k"], sampling["top_p"]
    return {
        "cfg_scale": sampling["cfg_scale"],
        "temperature": sampling["temperature"],
        "top_k": top_k if filters and 0 < top_k < model.vocabulary else None,
        "top_p": top_p if filters and top_p < 1 else None,
    }
