"""The jobs as Python calls, and what a prompt file's rows and results.jsonl carry."""

import itertools
import json
import shutil
from pathlib import Path

import pytest
import torch

import lantern_decode as ld
from lantern_decode import jobs
from lantern_decode.errors import Refusal
from support.commands import records, saved_model
from support.models import llamagen, save

DATA = Path(__file__).parents[1] / "data"
# Tiny models that read captions. LlamaGen's reads 8 tokens.
JANUS = ["--model", DATA / "format2/janus", "--dtype", "float32"]
LLAMAGEN = ["--model", DATA / "format2/t2i/gpt.pt", "--vq", DATA / "format1/vq.pt", "--grid", 4]
LLAMAGEN += ["--heads", 2, "--text-encoder", DATA / "format2/t5", "--nodes", 1]


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(llamagen(), tmp_path)
    return jobs.ModelFiles("gpt.pt", vq="vq.pt", grid=4, heads=2, dtype=torch.float32)


def tokens(folder):
    return [record["tokens"] for record in records(folder)]


def test_generate_prints_nothing_and_the_command_resumes_it(model, lantern, capsys, tmp_path):
    seen = []
    method = ld.Method(rule="bounded", k=5, nodes=4)
    sampling = jobs.Sampling(cfg_scale=2)
    done = jobs.generate(
        model, [2, 0], "out", method=method, sampling=sampling, progress=seen.append
    )
    assert capsys.readouterr() == ("", "")
    assert (done.new, done.earlier, done.failed) == (2, 0, {})
    assert [now.done for now in seen] == sorted(now.done for now in seen)
    assert (seen[0].done, seen[-1].done, seen[-1].total) == (0, 2, 2)
    decoder = ld.Decoder(saved_model(tmp_path, dtype=torch.float32), method=method, cfg_scale=2)
    assert tokens("out") == [result.tokens for result in decoder.generate([2, 0])]
    flags = ["--model", "gpt.pt", "--vq", "vq.pt", "--label", 2, 0, "--rule", "bounded", "--cfg", 2]
    assert "0 new and 2 earlier" in lantern("generate", *flags, "--out", "out")


def test_train_then_sweep(model, no_charts, capsys):
    state = torch.get_rng_state()
    with torch.no_grad():
        trained = jobs.train_drafter(model, "trained", samples=4, recipe=jobs.Recipe(epochs=1))
    assert 0 <= trained.top3 <= 1 and torch.equal(state, torch.get_rng_state())
    assert capsys.readouterr() == ("", "")
    metrics = jobs.Metrics(features=str(DATA / "format1/dino"))
    grid = {"draft": ["corrected"], "rule": ["bounded"], "delta": [0.3]}
    swept = jobs.sweep(model, None, "out", grid=grid, drafter="trained", metrics=metrics, count=4)
    assert [row.method["draft"] for row in swept.rows] == ["none", "corrected"]
    assert swept.rows[1].method["nodes"] > 1 and swept.table == Path("out/sweep.md").read_text()
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ("a fox", {}, "must be a list"),
        ([], {}, "empty"),
        (itertools.count(), {}, "limit"),
        ([ld.Request(0, prefix=[1])], {}, "prefix"),
        ([0], {"count": 2.5}, "integer"),
        ([0], {"layout": "coco"}, "geneval or dpg"),
        ([0], {"method": ld.Method(rule=lambda p, q, token: None)}, "names"),
    ],
)
def test_bad_arguments(prompts, options, message, model, no_weights):
    no_weights()
    with pytest.raises(Refusal, match=message):
        jobs.generate(model, prompts, "out", **options)


def test_each_row_has_its_own_settings_and_a_line_draws_its_image_again(lantern, tmp_path):
    (tmp_path / "p.csv").write_text(
        "Prompt,Seed,cfg,Negative Prompt,temperature,top_k\n"
        "a red fox,41,2,the snow,,\n"
        "a red fox,,,,0.5,3\n"
        f"the snow,{2**64 - 1},1,a fox,,\n"
    )
    flags = ["--prompts", tmp_path / "p.csv", "--seed", 10, "--top-p", 0.9]
    lantern("generate", *JANUS, *flags, "--out", tmp_path / "out")
    requests = [
        ld.Request("a red fox", seed=41, cfg_scale=2, negative_prompt="the snow"),
        ld.Request("a red fox", seed=11, temperature=0.5, top_k=3),
        ld.Request("the snow", seed=2**64 - 1, cfg_scale=1),
    ]
    decoder = ld.Decoder(ld.load_model(JANUS[1], dtype=torch.float32), nodes=1, top_p=0.9)
    expected = [result.tokens for result in decoder.generate(requests)]
    assert tokens(tmp_path / "out") == expected

    lines = (tmp_path / "out/results.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "again.jsonl").write_text(lines[1] + lines[0])
    lantern("generate", *JANUS, "--prompts", tmp_path / "again.jsonl", "--out", tmp_path / "again")
    assert tokens(tmp_path / "again") == [expected[1], expected[0]]

    (tmp_path / "p.csv").write_text((tmp_path / "p.csv").read_text().replace("41", "42"))
    refusal = lantern("generate", *JANUS, *flags, "--out", tmp_path / "out", fails=True)
    assert "row_settings is" in refusal


@pytest.mark.parametrize("more", [{"count": 5}, {"per_prompt": 3}])
def test_a_prompt_with_its_own_seed_never_repeats_an_image(more, model):
    jobs.generate(model, [ld.Request(1, seed=0), ld.Request(1, seed=2)], "out", **more)
    seeds = [record["seed"] for record in records("out")]
    assert seeds[:2] == [0, 2] and len(set(seeds)) == len(seeds) > 4
    assert len(set(map(tuple, tokens("out")))) == len(seeds)


def test_the_same_settings_in_another_form_are_the_same_run(model):
    Path("p.csv").write_text("label,cfg,top_k\n1,2,5\n")
    Path("p.json").write_text('[{"top_k": 5, "cfg_scale": 2, "label": 1}]')
    forms = [Path("p.csv"), Path("p.json"), [ld.Request(1, cfg_scale=2.0, top_k=5)]]
    assert [jobs.generate(model, form, "out").new for form in forms] == [1, 0, 0]


def test_a_bad_setting_names_its_row(model, no_weights):
    Path("p.csv").write_text("label,top_p\n1,0.5\n1,7\n")
    no_weights()
    with pytest.raises(Refusal, match="entry 2: top_p"):
        jobs.generate(model, Path("p.csv"), "out")


def test_a_column_by_its_name(model):
    Path("p.csv").write_text("id,guess,truth\n7,0,2\n")
    jobs.generate(model, jobs.PromptFile("p.csv", column="truth"), "out")
    assert [(record["source_id"], record["label"]) for record in records("out")] == [("7", 2)]


def test_some_of_a_list_of_captions_lead_back_to_their_places(lantern, tmp_path):
    captions = ["fox " * (1 + n % 5) + "snow" * (n // 5) for n in range(10)]
    (tmp_path / "captions.json").write_text(json.dumps(captions, indent=4))
    flags = ["--prompts", tmp_path / "captions.json", "--count", 3, "--out", tmp_path / "out"]
    lantern("generate", *JANUS, *flags)
    found = records(tmp_path / "out")
    assert [record["source_index"] for record in found] == [0, 3, 6]
    # LANTERN's scripts pair the sorted PNGs, or their numbers, with a list of captions.
    pairs = zip(sorted((tmp_path / "out").glob("*.png")), found, strict=True)
    for png, record in pairs:
        assert png.name == record["file"] and int(png.stem) == record["index"]
        assert record["prompt"] == captions[record["source_index"]].strip()


def test_a_cut_caption_is_said_and_marked(lantern, tmp_path):
    printed = lantern("generate", *LLAMAGEN, "--prompt", "a fox", "a fox " * 9, "--out", tmp_path)
    assert "1 of the captions are longer than the model reads" in printed
    assert [record.get("truncated") for record in records(tmp_path)] == [None, True]


def test_captions_that_cannot_be_drawn_are_each_named(lantern, no_weights, tmp_path):
    (tmp_path / "p.txt").write_text("一只狐狸\na fox\n雪地\n", "utf-8")
    no_weights()
    flags = ["--prompts", tmp_path / "p.txt", "--out", tmp_path / "out"]
    refusal = lantern("generate", *LLAMAGEN, *flags, fails=True)
    assert "entry 1" in refusal and "entry 3" in refusal and "entry 2" not in refusal


def test_unquoted_words_are_shown_as_the_prompts_that_they_are(lantern, tmp_path):
    printed = lantern("generate", *JANUS, "--prompt", "a", "red", "fox", "--out", tmp_path)
    assert "(3): 'a', 'red', 'fox'" in printed and '--prompt "a red fox"' in printed


def test_a_cut_negative_prompt_is_said(lantern, tmp_path):
    flags = ["--prompt", "a fox", "--negative-prompt", "red " * 20, "--out", tmp_path]
    assert "longer than the model reads" in lantern("generate", *LLAMAGEN, *flags)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate --count 1 --rule own.py:score", "the rule score must take (p, q, token)"),
        ("generate --count 1 --draft own.py:rule", "the draft rule must take (model)"),
        ("sweep --score own.py:rule", "the score rule must take (images, prompts)"),
        ("generate --count 1 --rule ~no-such-user/own.py:rule", "does not exist"),
        ("generate --count 1 --vq ~no-such-user/vq.pt", "does not exist"),
        ("train-drafter --samples 2 --lr 1e39", "--lr"),
        ("train-drafter --images one", "at least 2"),
    ],
)
def test_mistakes_are_refused_before_the_weights(command, message, model, lantern, no_weights):
    Path("own.py").write_text("def rule(p, q, token, depth): ...\ndef score(images, prompts): ...")
    Path("one/0").mkdir(parents=True)
    Path("one/0/a.txt").write_text("0")
    Path("one/0/a.png").touch()
    no_weights()
    name, *flags = command.split()
    assert message in lantern(name, "--model", "demo", "--out", "out", *flags, fails=True)


def test_a_drafter_with_a_bad_epsilon_is_refused(tmp_path):
    shutil.copytree(DATA / "format1/drafter", tmp_path, dirs_exist_ok=True)
    (tmp_path / "config.json").write_text('{"rms_norm_eps": "small"}')
    with pytest.raises(Refusal, match="rms_norm_eps must be a positive number"):
        ld.load_drafter(tmp_path, saved_model(DATA / "format1"))
