"""A transformers model's passes over several tokens, with a cache that rolls back."""

import copy
import inspect
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..reference import masks

AUDITED_TOKENS = 4
_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
# The most that two passes may differ, as a share of the logits' standard deviation.
_TOLERANCE = {True: 0.01, False: 0.1}  # by whether the model computes in fp32

_audited: weakref.WeakKeyDictionary[Any, set[object]] = weakref.WeakKeyDictionary()


def _cache_name(outputs: Any) -> str:
    for name in _CACHE_NAMES:
        if outputs.get(name) is not None:
            return name
    raise ValueError("speculative_generate needs a cache, and the model returned none")


def refuse_changing_rotation(model: Any, end: int) -> None:
    """Past some length, two kinds of rotary embedding follow a pass's last position, a draft's."""
    config = model.config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(x for x in rope.values() if isinstance(x, dict))):
        kind = settings.get("rope_type")
        if kind in ("dynamic", "longrope"):
            limit = config.max_position_embeddings
            if kind == "longrope":
                limit = settings["original_max_position_embeddings"]
            if end > limit:
                raise ValueError(
                    f"speculative_generate does not support {kind} rope scaling past {limit:,} "
                    f"tokens, and this call may reach {end:,}"
                )


class _Passes:
    """Holds the cache of `outputs`, the prompt's pass. `logits` [B,V] is that pass's last row."""

    def __init__(self, model: Any, outputs: Any, nodes: int) -> None:
        self.model = model
        self.name = _cache_name(outputs)
        self.cache = outputs[self.name]
        self.logits = outputs.logits[:, -1].to(torch.float32, copy=True)
        if not getattr(self.cache, "is_croppable", False):
            raise ValueError(
                f"speculative_generate needs a cache that can roll back, and this "
                f"{type(self.cache).__name__} cannot; try cache_implementation='dynamic'"
            )
        # Sliding windows and recurrent layers drop their past unless they are told to keep it.
        record = self.cache.activate_past_recording
        if inspect.signature(record).parameters:
            record(recurrent_states_to_keep=max(nodes, AUDITED_TOKENS))
        else:
            record()

    def stop_recording(self) -> None:
        """A caller who goes on with the cache never crops it, so its recorded past would grow."""
        for layer in getattr(self.cache, "self_attention_cache", self.cache).layers:
            if hasattr(layer, "record_past"):
                layer.record_past = False

    def run(self, generated: Tensor, nodes: int, cache: Any) -> Tensor:
        """Logits [B,nodes,V] for the last `nodes` of the `generated` tokens [B,T]."""
        raise NotImplementedError


class Conditional(_Passes):
    """Makes each pass's inputs with the model's own methods, as `generate` does."""

    def __init__(
        self, model: Any, prompt: Tensor, config: Any, inputs: dict[str, Any], nodes: int
    ) -> None:
        outputs = model._prefill(prompt, config, inputs)
        super().__init__(model, outputs, nodes)
        self._prompt = prompt
        outputs["logits"] = self.logits[:, None]  # frees the prompt's other rows
        self._outputs = outputs
        self._inputs = {0: inputs}  # masks and positions, by the number of generated tokens

    def run(self, generated: Tensor, nodes: int, cache: Any) -> Tensor:
        count = generated.shape[1]
        # A token at a time: not every model's method can add several.
        for known in range(max(self._inputs), count):
            longer = dict(self._inputs[known])
            extend = self.model._update_model_kwargs_for_generation
            self._inputs[known + 1] = extend(self._outputs, longer, is_encoder_decoder=False)
        oldest = count - nodes - AUDITED_TOKENS  # no rollback goes further
        self._inputs = {known: x for known, x in self._inputs.items() if known > oldest}
        inputs = self._inputs[count] | {self.name: cache}
        if "logits_to_keep" in inputs:
            inputs["logits_to_keep"] = nodes
        ids = torch.cat([self._prompt, generated], 1)
        inputs = self.model.prepare_inputs_for_generation(ids, next_sequence_length=nodes, **inputs)
        return self.model(**inputs, return_dict=True).logits[:, -nodes:]


class Unconditional(_Passes):
    """The passes that transformers' guidance `processor` would make a token at a time."""

    def __init__(self, processor: Any, prompt: Tensor, nodes: int) -> None:
        context = processor.unconditional_context
        negative = prompt[:, -1:] if context["input_ids"] is None else context["input_ids"]
        mask = context["attention_mask"]
        self._mask = torch.ones_like(negative) if mask is None else mask
        self.scale = processor.guidance_scale
        outputs = processor.model(negative, attention_mask=self._mask, use_cache=True)
        super().__init__(processor.model, outputs, nodes)

    def run(self, generated: Tensor, nodes: int, cache: Any) -> Tensor:
        mask = F.pad(self._mask, (0, generated.shape[1]), value=1)
        tokens = generated[:, -nodes:].to(mask.device)
        return self.model(tokens, attention_mask=mask, use_cache=True, **{self.name: cache}).logits


def _distance(logits: Tensor, expected: Tensor) -> float:
    """Between two [B,n,V]. The median over n, since one token may take another expert."""
    unmasked = ~masks.far_below(expected.float())
    centered = [torch.where(unmasked, x.float(), torch.nan) for x in (logits, expected)]
    ours, theirs = (x - x.nanmean(2, keepdim=True) for x in centered)
    error = (ours - theirs).square().nansum(2) / theirs.square().nansum(2).clamp(min=1e-12)
    return float(error.sqrt().median(1).values.max())


def audit_once(passes: _Passes, inputs: dict[str, Any], room: int, device: torch.device) -> None:
    """Raises ValueError unless a pass over several tokens, after a rollback, equals single ones.

    `room` is how many generated tokens the model may read. It runs once for each kind of call.
    """
    model = passes.model
    given = frozenset(name for name, value in inputs.items() if value is not None)
    layers = frozenset(map(type, getattr(passes.cache, "layers", ())))
    kind = (type(passes), model.config._attn_implementation, layers, given)
    count = min(AUDITED_TOKENS, room, passes.logits.shape[1])
    if count < 2 or kind in _audited.setdefault(model, set()):
        return
    tokens = passes.logits.topk(count).indices.to(device)
    spare = copy.deepcopy(passes.cache)
    expected = []
    for end in range(1, count + 1):
        expected.append(passes.run(tokens[:, :end], 1, spare))
        spare.crop(0)
    del spare
    for trial in (tokens.flip(1), tokens):  # the first leaves something to forget
        logits = passes.run(trial, count, passes.cache)
        passes.cache.crop(-count)
    in_fp32 = model.dtype == logits.dtype == torch.float32
    distance = _distance(logits, torch.cat(expected, 1)) if logits.shape[1] == count else torch.inf
    if distance > _TOLERANCE[in_fp32]:
        raise ValueError(
            f"speculative_generate cannot run this {type(model).__name__}: its logits for several "
            "tokens in one pass are not those that it gives a token at a time. Its mask or its "
            "positions may assume one token, or it may keep state outside its cache"
        )
    if count == AUDITED_TOKENS:
        _audited[model].add(kind)
