"""A `Speculator` chain as transformers' `custom_generate`."""

import numbers
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import checks, rules
from ..ops.distribution import distribution
from ..speculator import Speculator, Step
from ._filters import trailing_filters
from ._passes import Conditional, Unconditional, audit_once, refuse_changing_rotation

_EXACT = rules.Exact()
_OLDEST = (5, 17)


def _refuse(model: Any, config: Any) -> None:
    version = sys.modules["transformers"].__version__
    if tuple(map(int, version.split(".")[:2])) < _OLDEST:
        raise ImportError(f"speculative_generate needs transformers 5.17 or newer, not {version}")
    mode = config.get_generation_mode().value
    unsupported = {
        f"num_beams={config.num_beams}": (config.num_beams or 1) > 1,
        mode: mode not in ("sample", "greedy_search"),
        "use_cache=False": not config.use_cache,
        "an encoder-decoder model": model.config.is_encoder_decoder,
        "output_attentions": config.return_dict_in_generate and config.output_attentions,
        "output_hidden_states": config.return_dict_in_generate and config.output_hidden_states,
    }
    for name, asked in unsupported.items():
        if asked:
            raise ValueError(f"speculative_generate does not support {name}")


def _seeds(seed: int | Sequence[int] | Tensor | None, batch: int, sampling: bool) -> Any:
    if seed is None:
        seed = int(torch.randint(2**62, (), device="cpu")) if sampling else 0
    if isinstance(seed, numbers.Integral):
        return [int(seed) + request for request in range(batch)]
    return seed


def _is_guidance(processor: Any) -> bool:
    name = type(processor).__name__
    return (
        name == "UnbatchedClassifierFreeGuidanceLogitsProcessor" and processor.guidance_scale != 1
    )


def _guide(logits: Tensor, uncond_logits: Tensor, scale: float) -> Tensor:
    """On log-probabilities, as in transformers: a penalty that follows depends on the sign."""
    uncond = uncond_logits.to(logits).log_softmax(-1)
    return scale * (logits.log_softmax(-1) - uncond) + uncond


class _Sequences:
    """What `generate` returns. Processors and criteria see each token once and in order, as there.

    So those that keep state, such as a grammar, need no rollback.
    """

    def __init__(
        self, prompt: Tensor, processors: list[Any], criteria: Any, config: Any, exact: bool
    ) -> None:
        self.ids = prompt
        self.finished = torch.zeros(len(prompt), dtype=torch.bool, device=prompt.device)
        self.processors, self.filters = trailing_filters(processors)
        # transformers' top-p cuts some of the tokens that tie at its edge, as bf16 logits often do,
        # and the kernels keep them all. So it runs as it is, unless the tokens it cuts may pool.
        self.draft_filters: dict[str, Any] = {}
        if exact and config.do_sample and "top_p" in self.filters:
            self.draft_filters = self.filters
            self.processors = processors
            self.filters = {}
        self._warpers = processors[len(self.processors) :]  # what `filters` stands for
        self._criteria = criteria
        self.pad = None  # what a finished sequence emits. With no end token, it just goes on
        if any(hasattr(criterion, "eos_token_id") for criterion in criteria):
            self.pad = config._pad_token_tensor.to(prompt.device)
        recorded = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if recorded and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if recorded and config.output_logits else None

    def process(self, scores: Tensor, logits: Tensor) -> Tensor:
        """The next token's guided `scores` [B,V], through every processor but `filters`."""
        if self.logits is not None:
            self.logits += (logits.to(scores, copy=True),)
        scores = scores.clone()
        for processor in self.processors:
            scores = processor(self.ids, scores)
        if self.scores is not None:
            warped = scores.clone()
            for warper in self._warpers:
                warped = warper(self.ids, warped)
            self.scores += (warped,)
        return scores

    def padded(self, tokens: Tensor) -> Tensor:
        """`tokens` [B,M], with the padding token in finished sequences."""
        if self.pad is None:
            return tokens
        return torch.where(self.finished[:, None], self.pad, tokens)

    def append(self, tokens: Tensor) -> bool:
        """Adds `tokens` [B]. Returns whether that finished some sequence."""
        self.ids = torch.cat([self.ids, self.padded(tokens[:, None])], 1)
        ended = self._criteria(self.ids, self.scores) & ~self.finished
        self.finished |= ended
        return bool(ended.any())


def _follow(
    spec: Speculator, step: Step, sequences: _Sequences, scores: Tensor, logits: Tensor
) -> int:
    """Emits tokens along the chain while every request accepts its draft. Returns how many.

    Their rows of `scores` [B,N,V] are processed in place. The others only make later drafts.
    """
    nodes = scores.shape[1]
    for node in range(nodes):
        row = sequences.process(scores[:, node], logits[:, node])
        if sequences.pad is not None:  # a finished sequence accepts any draft, to delay no other
            draft = step.tokens[:, min(node + 1, nodes - 1), None]
            certain = torch.full_like(row, -torch.inf).scatter_(1, draft, 0.0)
            row = torch.where(sequences.finished[:, None], certain, row)
        scores[:, node] = row
        tokens, accepted = spec._preview(node, scores[:, node])
        if sequences.append(tokens) or not accepted:
            break
    return node + 1


def speculative_generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    *,
    row: int | None = None,
    nodes: int = 16,
    seed: int | Sequence[int] | Tensor | None = None,
    rule: rules.Rule = _EXACT,
    **model_kwargs: Any,
) -> Any:
    """Pass it to `model.generate` as `custom_generate`, with `row`, `nodes`, `seed` and `rule`.

    It runs a `Speculator` chain on the model's own layers, and returns what `generate` would. On
    its first use with a model, it checks that the model can take several tokens in a pass.

    Args:
        row, nodes, rule: as for `Speculator`.
        seed: sequence i has `seed` + i, or `seed[i]`. By default it comes from torch's generator.
    """
    config = generation_config
    _refuse(model, config)
    nodes = checks.integer("nodes", nodes, 1, checks.MAX_NODES)
    prompt_length = input_ids.shape[1]
    length = max(1, (stopping_criteria.max_length or config.max_length) - prompt_length)
    processors = list(logits_processor)
    guidance = processors.pop(0) if processors and _is_guidance(processors[0]) else None
    exact = isinstance(rule, rules.Exact) or nodes == 1
    sequences = _Sequences(input_ids, processors, stopping_criteria, config, exact)

    cond = Conditional(model, input_ids, config, model_kwargs, nodes)
    refuse_changing_rotation(model, int(cond.cache.get_seq_length()) + length - 1)
    uncond = guidance and Unconditional(guidance, input_ids, nodes)
    streams = [cond, uncond] if uncond else [cond]
    for passes in streams if nodes > 1 else ():
        audit_once(passes, model_kwargs, length - 1, input_ids.device)

    def guided(logits: list[Tensor]) -> Tensor:
        scores = logits[0].to(input_ids.device, torch.float32, copy=True)
        return _guide(scores, logits[1], uncond.scale) if uncond else scores

    filters = sequences.filters if config.do_sample else {"temperature": 0.0}
    spec = Speculator(
        sequences.process(guided([passes.logits for passes in streams]), cond.logits),
        length=length,
        seeds=_seeds(seed, len(input_ids), config.do_sample),
        row=row,
        nodes=nodes,
        rule=rule,
        **filters,
    )
    # A temperature that is no setting of ours must still reach the rows that make drafts.
    has_temperature = "temperature" in filters | sequences.draft_filters
    temperature = 1.0 if has_temperature else config.temperature or 1.0
    sequences.append(spec.tokens[:, 0])
    while not sequences.finished.all() and (step := next(spec, None)):
        width = step.tokens.shape[1]
        drafts = sequences.padded(step.tokens[:, 1:])
        generated = torch.cat([sequences.ids[:, prompt_length:], drafts], 1)
        logits = [passes.run(generated, width, passes.cache) for passes in streams]
        scores = guided(logits)
        emitted = _follow(spec, step, sequences, scores, logits[0])
        scores[:, emitted:].div_(temperature).nan_to_num_(nan=0.0, posinf=0.0)
        if sequences.draft_filters and emitted < width:
            p = distribution(scores[:, emitted:], **sequences.draft_filters)
            scores[:, emitted:] = p.log()
        spec._accept(scores, None, emitted)
        for passes in streams:
            passes.cache.crop(emitted - width)
    cond.stop_recording()

    if not config.return_dict_in_generate:
        return sequences.ids
    output = sys.modules["transformers.generation.utils"].GenerateDecoderOnlyOutput
    name = "cache" if "cache" in output.__dataclass_fields__ else "past_key_values"
    recorded = {"scores": sequences.scores, "logits": sequences.logits, name: cond.cache}
    return output(sequences=sequences.ids, **recorded)
