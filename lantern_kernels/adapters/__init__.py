"""Other decoders' calling conventions, translated to `verify`. docs/adapters.md shows each."""

from . import eagle, sglang, transformers, vllm

__all__ = ["eagle", "sglang", "transformers", "vllm"]
