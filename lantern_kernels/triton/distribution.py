"""The target distribution, a program a row."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language import constexpr, tensor

from ..core.arguments import Target
from . import launch
from .filters import softmax
from .row import block_at, read, row_at, setting, total_weight, valid_filters, weigh


@triton.jit
def distribution_kernel(
    out: tensor,
    rows: tensor,
    first: tensor,
    vocabulary: tensor,
    cond: tensor,
    cond_strides: tl.tuple,
    uncond: tensor,
    uncond_strides: tl.tuple,
    scales: tensor,
    scale_stride: tensor,
    scale: tensor,
    temperatures: tensor,
    temperature_stride: tensor,
    temperature: tensor,
    top_ks: tensor,
    top_k_stride: tensor,
    top_k: tensor,
    top_ps: tensor,
    top_p_stride: tensor,
    top_p: tensor,
    GUIDED: constexpr,
    WIDTH: constexpr,
    BLOCK: constexpr,
) -> None:
    program = tl.program_id(0).to(tl.int64)
    request = program // rows
    index = program % rows
    filters = (
        setting(scales, scale_stride, scale, request),
        setting(temperatures, temperature_stride, temperature, request),
        setting(top_ks, top_k_stride, top_k, request),
        setting(top_ps, top_p_stride, top_p, request),
    )
    row = row_at(cond, cond_strides, uncond, uncond_strides, request, index, first, filters[0])
    out += program * vocabulary
    columns = tl.arange(0, BLOCK)
    held, low, high, sound = read(row, WIDTH, BLOCK, GUIDED)
    sound = sound & valid_filters(filters, GUIDED)
    if sound:
        weight = softmax(row, held, low, high, filters, WIDTH, GUIDED)
        share = 1.0 / total_weight(row, held, weight, WIDTH, GUIDED)
        for start in range(0, WIDTH, BLOCK):
            probs = weigh(block_at(row, held, start, WIDTH, GUIDED), weight) * share
            tl.store(out + first + start + columns, probs, start + columns < WIDTH)
    if ~sound | (vocabulary > WIDTH):
        for start in range(0, vocabulary, BLOCK):
            ids = start + columns
            unwritten = (ids < vocabulary) & (~sound | (ids < first) | (ids >= first + WIDTH))
            tl.store(out + ids, tl.where(sound, 0.0, float("nan")), unwritten)


def distribution(target: Target) -> Tensor:
    batch, rows, vocabulary = target.logits.shape
    out = target.logits.new_empty(target.logits.shape, dtype=torch.float32)
    with launch.on_device(out):
        distribution_kernel[(batch * rows,)](
            out,
            rows,
            target.lo,
            vocabulary,
            *launch.target(target),
            GUIDED=target.uncond is not None,
            **launch.row_shape(target.hi - target.lo),
            enable_fp_fusion=False,
        )
    return out
