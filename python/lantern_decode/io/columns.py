"""The names of a prompt file's columns or fields, in order of preference."""

import functools
import re

TEXTS = ("prompt", "prompts", "caption", "captions", "text")
LABELS = ("label", "labels", "classid", "class")
IDS = ("sourceid", "imageid", "id", "itemid", "promptid", "filename")
# The keyword of `Request` that each name gives.
SETTINGS = {"seed": "seed", "temperature": "temperature", "topk": "top_k", "topp": "top_p"}
SETTINGS |= dict.fromkeys(("cfg", "cfgscale", "guidance", "guidancescale"), "cfg_scale")
SETTINGS |= dict.fromkeys(("negativeprompt", "negprompt", "negative"), "negative_prompt")
KNOWN = {*TEXTS, *LABELS, *IDS, *SETTINGS}


@functools.lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """One spelling for "Negative Prompt", "negative_prompt" and "negativePrompt"."""
    return re.sub(r"[\s_-]", "", name).lower()
