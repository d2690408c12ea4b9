"""The names of a prompt file's columns or fields, in order of preference."""

import functools
import re

TEXTS = ("prompt", "prompts", "caption", "captions", "text")
LABELS = ("label", "labels", "classid", "class")
IDS = ("sourceid", "imageid", "id", "itemid", "promptid", "filename")
# The keyword of `Request` that each name gives.
_SPELLINGS = {
    "seed": "seed seeds randomseed noiseseed evaluationseed",
    "temperature": "temperature",
    "top_k": "topk",
    "top_p": "topp",
    "cfg_scale": "cfg cfgscale cfgweight guidance guidancescale evaluationguidance",
    "negative_prompt": "negative negativeprompt negativeprompts negativetext negprompt negprompts",
}
SETTINGS = {name: keyword for keyword, names in _SPELLINGS.items() for name in names.split()}
KNOWN = {*TEXTS, *LABELS, *IDS, *SETTINGS}


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """One spelling for "Negative Prompt:", "negative_prompt" and "negativePrompt"."""
    return re.sub(r"[\s_:-]", "", name).lower()
