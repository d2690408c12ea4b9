import re
import runpy
from pathlib import Path

import torch
import transformers

EXAMPLE = str(Path(__file__).parents[2] / "python/examples/kernel_loop.py")


def test_the_example_gives_transformers_greedy_text(hub, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", [EXAMPLE, "--tokens=16"])
    hub("distilbert/distilgpt2")
    runpy.run_path(EXAMPLE, run_name="__main__")
    output = capsys.readouterr().out
    assert "the same as transformers' own" in output
    assert int(re.search(r"16 tokens in (\d+) steps", output)[1]) < 12


def test_a_long_prompt_and_grouped_heads():
    """A random model's text hangs on every slot and position, so it shows any slip in them."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.5, eos_token_id=None)
    model, prompt = transformers.LlamaForCausalLM(config).eval(), torch.randint(8, (1, 260))
    expected = model.generate(prompt, max_new_tokens=60, do_sample=False)[0, 260:].tolist()

    example = runpy.run_path(EXAMPLE)
    transformers.AttentionInterface.register("tree", example["attend"])
    model.set_attn_implementation("tree")
    new, steps = example["generate"](model, prompt[0].tolist(), 60, -1)
    assert new == expected and steps < 50
    stopped, _ = example["generate"](model, prompt[0].tolist(), 60, expected[9])
    assert stopped == expected[: expected.index(expected[9]) + 1]
