"""A step of llama.cpp on a Llama of random weights. It needs llama-cpp-python and gguf.

Build llama-cpp-python from source: a prebuilt one may lack this CPU's vector instructions.
"""

from collections.abc import Callable
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch

from lantern_decode.models.base import Shape

ROWS = 2  # a guided image's sequences


@llama_cpp.llama_log_callback
def _silence(level: int, text: bytes, data: object) -> None:
    pass


def write_model(path: Path, shape: Shape, vocabulary: int, kind: str) -> None:
    """`kind` is a ggml type, such as "f16" or "q4_0"."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(vocabulary)
    writer.add_context_length(2048)
    writer.add_embedding_length(shape.width)
    writer.add_block_count(shape.layers)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    stored = gguf.GGMLQuantizationType[kind.upper()]
    random = np.random.default_rng(0)

    def add_matrix(name: str, outputs: int, inputs: int) -> None:
        some = gguf.quantize(0.02 * random.standard_normal((64, inputs), np.float32), stored)
        writer.add_tensor(f"{name}.weight", np.tile(some, (outputs // 64, 1)), raw_dtype=stored)

    def add_norm(name: str) -> None:
        writer.add_tensor(f"{name}.weight", np.ones(shape.width, np.float32))

    add_matrix("token_embd", vocabulary, shape.width)
    add_matrix("output", vocabulary, shape.width)
    add_norm("output_norm")
    for layer in range(shape.layers):
        for name in ("attn_q", "attn_k", "attn_v", "attn_output"):
            add_matrix(f"blk.{layer}.{name}", shape.width, shape.width)
        add_matrix(f"blk.{layer}.ffn_gate", shape.inner, shape.width)
        add_matrix(f"blk.{layer}.ffn_up", shape.inner, shape.width)
        add_matrix(f"blk.{layer}.ffn_down", shape.width, shape.inner)
        add_norm(f"blk.{layer}.attn_norm")
        add_norm(f"blk.{layer}.ffn_norm")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


class Model:
    """Two sequences with `cached` tokens each."""

    def __init__(self, path: Path, cached: int) -> None:
        llama_cpp.llama_log_set(_silence, None)
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), defaults)
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = ROWS * 512
        settings.n_seq_max = ROWS
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED  # a fifth faster
        settings.n_threads = 1
        settings.n_threads_batch = 1
        self.context = llama_cpp.llama_init_from_model(self.model, settings)
        self.cached = cached
        self.batches: list[llama_cpp.llama_batch] = []
        self._decode(self._batch(0, cached, logits=False))

    def _batch(self, first: int, count: int, *, logits: bool) -> llama_cpp.llama_batch:
        batch = llama_cpp.llama_batch_init(ROWS * count, 0, 1)
        batch.n_tokens = ROWS * count
        for i in range(ROWS * count):
            batch.token[i] = i
            batch.pos[i] = first + i % count
            batch.n_seq_id[i] = 1
            batch.seq_id[i][0] = i // count
            batch.logits[i] = logits
        self.batches.append(batch)
        return batch

    def _decode(self, batch: llama_cpp.llama_batch) -> None:
        if status := llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError(f"llama_decode returned {status}")
        llama_cpp.llama_synchronize(self.context)

    def step(self, nodes: int) -> Callable[[], None]:
        """A pass over a chain, with logits for each node. It does no drafting and no sampling."""
        batch = self._batch(self.cached, nodes, logits=True)
        memory = llama_cpp.llama_get_memory(self.context)

        def run() -> None:
            threads = torch.get_num_threads()
            llama_cpp.llama_set_n_threads(self.context, threads, threads)
            self._decode(batch)
            llama_cpp.llama_memory_seq_rm(memory, -1, self.cached, -1)

        return run

    def close(self) -> None:
        for batch in self.batches:
            llama_cpp.llama_batch_free(batch)
        llama_cpp.llama_free(self.context)
        llama_cpp.llama_model_free(self.model)
