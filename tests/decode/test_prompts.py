import gzip
import json
import subprocess
import sys

import pytest

from lantern_decode.errors import BadValue
from lantern_decode.io import prompts

pytestmark = pytest.mark.filterwarnings("error")  # a clean file is read without a word

PROMPTS = ["a café, at night", 'a sign: "open"', "12"]
FILES = {
    "p.txt": 'a café, at night\n\n  a sign: "open"\n12',
    "p.csv": 'id,Prompt\n1,"a café, at night"\n\n2,"a sign: ""open"""\n3,12\n,\n',
    "semicolons.csv": 'sep=;\ncaption;note\na café, at night;x\na sign: "open";\n12\n',
    "one column.csv": 'prompt\na café, at night\na sign: "open"\n12\n',
    "p.TSV": '\nPrompt\tCategory\na café, at night\tx\na sign: "open"\ty\n12\tz\n',
    "p.json": json.dumps(PROMPTS, ensure_ascii=False),
    "p.jsonl": "\n\n".join(json.dumps({"text": prompt}) for prompt in PROMPTS),
    "coco.json": json.dumps(
        {"images": [], "annotations": [{"id": 1, "caption": p} for p in PROMPTS]}
    ),
}
FILES |= {
    "excel.txt": 'id\tPrompt\n1\t"a café, at night"\n2\t"a sign: ""open"""\n3\t12\n',
    "commas.txt": FILES["p.csv"],
    "markdown.txt": '| n | Prompt |\n|:-|--|\n| 1 | a café, at night|\n|2|a sign: "open"|\n|3|12',
    "bars.csv": 'prompt|n\n-----|--\na café, at night|1\na sign: "open"|2\n12|3',
    "keyed.json": json.dumps({f"{i}.jpg": p for i, p in enumerate(PROMPTS)}),
    "p.ndjson": FILES["p.jsonl"],
    "lines.json": FILES["p.jsonl"],
    "json.txt": FILES["p.json"],
    "list.jsonl": FILES["p.json"],
    "mjhq.json": json.dumps({f"a{i}": {"prompt": p} for i, p in enumerate(PROMPTS)}),
    "named.json": json.dumps({"version": 2, "prompts": PROMPTS}),
    "wrapped.json": json.dumps({"tags": ["x"], "data": [{"prompt": p} for p in PROMPTS]}),
    "titled.txt": "Prompts:\n" + FILES["p.txt"],
    "pandas.json": json.dumps({"id": [1, 2, 3], "Prompt": PROMPTS}),
    "columns.json": json.dumps({"n": dict(enumerate("abc")), "text": dict(enumerate(PROMPTS))}),
}


@pytest.fixture
def entries(tmp_path):
    def read(name, contents, labelled=False, **options):
        data = contents.encode() if isinstance(contents, str) else contents
        (tmp_path / name).write_bytes(data)
        return prompts.read_prompts(tmp_path / name, labelled, **options)

    return read


@pytest.fixture
def read(entries):
    return lambda *arguments, **options: [e.prompt for e in entries(*arguments, **options)]


@pytest.mark.parametrize("name", FILES)
def test_as_people_save_them(name, read):
    saved = {"utf-8": "\n", "utf-8-sig": "\r\n", "utf-16": "\r\n", "utf-32": "\r"}
    for encoding, newline in saved.items():
        assert read(name, FILES[name].replace("\n", newline).encode(encoding)) == PROMPTS


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Mädchen mit großem Hut", "mac_roman"),
        ("a dog’s bone", "cp1252"),
        ("海边的灯塔", "gbk"),
        ("маяк на берегу моря", "cp1251"),
        ("海辺の灯台", "iso2022_jp"),
    ],
)
def test_an_encoding_is_named_and_never_guessed(text, encoding, read):
    data = f"a fox\r\n\r\n{text}".encode(encoding)
    with pytest.raises(BadValue, match="line 3 .*--encoding"):
        read("p.txt", data)
    assert read("p.txt", data, encoding=encoding) == ["a fox", text]
    assert read("p.txt", text.encode("utf-8-sig"), encoding=encoding) == [text]


@pytest.mark.parametrize("encoding", ["punycode", "undefined", "hex", "abacus"])
def test_a_codec_that_reads_no_text_is_refused(encoding, read):
    with pytest.raises(BadValue, match=encoding):
        read("p.txt", b"a fox\n", encoding=encoding)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "3\n0\n"),
        ("p.json", "[3.0, 0]"),
        ("p.csv", "text,label\nx,3\ny,0"),
        ("p.txt", "3.0\n0.00\n"),
        ("p.csv", "class,class_id\nfox,3\nbarn,0"),
        ("p.json", '{"prompt": ["a fox", "a barn"], "label": [3, 0]}'),
        ("p.csv", "id;Class\n1;3,00\n2;0"),
    ],
)
def test_labels(name, text, read):
    assert read(name, text, True) == [3, 0]


@pytest.mark.parametrize("label", ["2.07E+02", "1.000", "1,000", "3.5", "fox"])
def test_a_doubtful_label_is_refused(label, read):
    with pytest.raises(BadValue, match="entry 2 .* not one label"):
        read("p.csv", f"id;label\n1;3\n2;{label}", True)


@pytest.mark.parametrize(
    ("name", "contents", "message"),
    [
        ("p.txt", "\n \n", "no prompts"),
        ("p.txt", "a fox".encode("utf-16-le"), "line 1 .*--encoding"),
        ("p.txt", "é\n".encode() + b"a dog\x92s", "line 2 .*--encoding"),
        ("p.txt", b"\x89PNG\r\n\x1a\n\0\0", "a picture"),
        ("p.xlsx", b"PK\x03\x04\x14\0", "xlsx"),
        ("p.csv", b"PAR1\x15\x04\x15", "Parquet"),
        ("p.csv.gz", gzip.compress(b"prompt\na fox", mtime=0), "gzip"),
        ("p.yaml", "prompts:\n  - a fox", "markup"),
        ("p.txt", "{\\rtf1\\ansi a fox}", "markup"),
        ("p.txt", "<!DOCTYPE html><p>404", "markup"),
        ("p.tsv", "```tsv\nprompt\tn\na fox\t1\n```", "```"),
        ("p.txt", "~~~\nprompt\tn\na fox\t1\n~~~", "markup"),
        # Tables
        ("p.csv", "class,label\nfox,3", "'3', which is not one prompt"),
        ("p.csv", "id,title\n1,x\n", "id,title.*--column"),
        ("p.csv", "id,prompt_en,class\n1,a fox,animal", "id, prompt_en, class, and --column"),
        ("p.csv", "id,prompt\n1,a dog, asleep\n", "row 1 has more fields"),
        ("p.txt", "| n | prompt |\n| 1 | this|that |", "row 1 has more fields"),
        ("p.csv", 'id,prompt\n1,"a dog\n2,a cat\n', "quotation mark"),
        ("p.tsv", 'prompt\n"a\nb\n12"', "quotation marks"),
        ("p.csv", 'id,prompt\n1,"a\n2,b\n3,12"', "quotation marks"),
        ("p.csv", 'prompt,seed\n"a,1\n12",2', "quotation marks"),
        ("p.txt", "caption,logo\na fox\na barn", "a header"),
        ("p.csv", "prompt,Prompt\na,b", "more than one column"),
        ("p.csv", "id,prompt\n1,a\nid,prompt\n2,b", "row 2 .* second header"),
        ("p.csv", "id,prompt\n1,a\n2,b\nTotal,2\n", "row 3 is a total"),
        # Lines that may be more than prompts
        ("p.txt", "logo,text\na fox\na barn", "'logo,text' could be a prompt or a header"),
        ("p.txt", "prompt_en,style\na fox,anime", "a header"),
        ("p.txt", "Mine\nPrompt\na fox", "a header"),
        ("p.txt", "name,description\nfox,a fox", "a header"),
        ("p.txt", "Name | Idea\n---|---\nfox | a fox", "a header"),
        ("p.txt", "Mine\n====\na fox\na barn", "a header"),
        ("p.txt", "a fox\nNegative prompt: blur", "a setting"),
        ("p.txt", "1.jpg,a fox\n2.jpg,a barn", "a table"),
        ("p.txt", "val/1.PNG a fox", "a table"),
        ("p.txt", "1\ta fox", "a table"),
        ("p.txt", "1,a fox\n2,a barn", "a table"),
        ("p.txt", 'a barn\n"a fox, red"', "a table"),
        ("p.txt", "Mine:\n- a fox\n- a barn", "a list"),
        ("p.txt", "1. a fox\n2. a barn", "a list"),
        ("p.txt", "['a fox', 'a barn']", "a list"),
        ("p.txt", "# Mine\na fox", "a comment"),
        # JSON
        ("p.json", '["a", ', "cannot read"),
        ("p.jsonl", '"a"\n\n{"text": }\n', "line 3"),
        ("p.json", '{"a": 1}', "its columns are a,"),
        ("p.json", '{"n": 2, "data": ["a", "b"]}', "n, data, and --column"),
        ("p.jsonl", '{"prompt_en": "a fox", "style": "anime"}', "prompt_en, style, and --column"),
        ("p.json", '["a", 1.5]', "entry 2"),
        ("p.json", '[{"caption": ["a", "b"]}]', "entry 1 .* not one prompt"),
        ("p.json", '{"anime": ["a"], "text": ["b"], "photo": ["c"]}', "anime, text, photo"),
        ("p.json", '{"anime": ["a", "d"], "text": ["b"]}', "anime, text"),
        ("p.json", '{"prompts": ["a"], "more": ["b", "c"]}', "prompts, more"),
        ("p.json", '{"anime": {"1": "a"}, "text": {"2": "b"}}', "anime, text"),
        ("p.json", '{"animals": "a fox", "text": "a sign"}', "animals, text"),
        ("p.json", '{"a fox": "animal", "a barn": "place"}', "a fox, a barn"),
        ("p.json", '{"train": [{"text": "a"}], "val": [{"text": "b"}]}', "train, val.*--column"),
        ("p.json", '{"1": "a fox", "1": "a barn"}', "'1' stands twice"),
        ("p.jsonl", '{"prompt": "a", "Prompt": "b"}', "field twice"),
        # Settings
        ("p.csv", "prompt,seed\na,1.23457E+11", "entry 1 .* seed"),
        ("p.csv", "prompt;top_k\na;1.000", "top_k"),
        ("p.csv", "prompt,cfg\na,high", "cfg_scale"),
        ("p.csv", "prompt,cfg,guidance\na,2,3", "two values"),
        ("p.jsonl", '{"prompt": "a", "seed": [1, 2]}', "seed"),
    ],
)
def test_refusals_name_the_cause(name, contents, message, read):
    with pytest.raises(BadValue, match=message):
        read(name, contents)


@pytest.mark.parametrize(
    ("name", "text", "column"),
    [
        ("p.csv", "id,prompt_en,class\n1,a fox,animal", "prompt_en"),
        ("p.csv", "prompt,Prompt EN\nein Fuchs,a fox", "prompt_en"),
        ("p.txt", "logo,text\n1,a fox", "text"),
        ("p.csv", "提示,n\na fox,1", "提示"),
        ("p.jsonl", '{"prompt": "fox", "long": "a fox"}', "long"),
        ("p.json", '{"anime": ["a fox"], "text": ["b", "c"]}', "anime"),
    ],
)
def test_a_named_column(name, text, column, read):
    assert read(name, text, column=column) == ["a fox"]
    with pytest.raises(BadValue, match="absent"):
        read(name, text, column="absent")


@pytest.mark.parametrize(
    ("name", "text", "expected", "warning"),
    [
        ("p.csv", "Our set,\n\nid,prompt\n1,a\n2,b", "a b", "line 3 is the header"),
        ("p.csv", "Our set\nprompt\na\nb", "a b", "line 2 is the header"),
        ("p.csv", "Prompts\nid,prompt\n1,a\n2,b", "a b", "line 2 is the header"),
        ("p.csv", "Prompts,\nname,text\n1,a\n2,b", "a b", "line 2 is the header"),
        ("p.csv", "Prompts\nname,text\n1,a\n2,b", "a b", "line 2 is the header"),
        ("p.csv", "Prompts, 2024\nid,prompt\n1,a\n2,b", "a b", "line 2 is the header"),
        ("p.csv", "Prompts\nprompt\na\nb", "a b", "line 2 is the header"),
        ("p.txt", "Our set\nid\tprompt\n1\ta\n2\tb", "a b", "line 2 is the header"),
        ("p.csv", "prompt,text\na,x\n,y\nb,z", "a b", "skipped.*entry 2"),
        ("p.json", '{"annotations": [{"caption": null}, {"caption": "a"}]}', "a", "entry 1"),
        ("p.csv", "item_id,text,ask\n1,a,x\n1,a,y\n1,a,z", "a a a", "repeats.*entry 2 and 1 more"),
        ("p.txt", "cafÃ©", "café", "repaired"),
        ("p.jsonl", '"a\\ud83d"', "a\ufffd", "repaired"),  # half of an emoji
    ],
)
def test_what_is_skipped_or_repeats_is_said(name, text, expected, warning, read):
    with pytest.warns(UserWarning, match=warning):
        assert read(name, text) == expected.split(" ")


@pytest.mark.parametrize(
    "text",
    [
        "a poster, text, red\na fox, snow, night\n[photo] a barn\ntext",
        "a poster, caption, red\na fox, snow, night",
        "a fox\nlogo,text\nbarn,red",
        '["Neon"] sign\na fox',
        '{"Open"} sign',
        '"OPEN" on a door, at "night"\na 5" nail',
        "1,000 cats\n3. Place, a medal",
    ],
)
def test_prompts_that_only_resemble_a_table_or_json(text, read):
    assert read("p.txt", text) == text.split("\n")
    assert read("p.csv", "prompt\n" + text) == text.split("\n")


def test_a_header_settles_doubtful_lines(read):
    lines = ["logo,text", "# 1 fan", "- a fox", "- a\tbarn"]
    assert read("p.txt", "\n".join(["Prompt", *lines])) == lines


@pytest.mark.parametrize("row", ["{}\tx", "1\t{}"])
def test_stray_quotation_marks_do_not_join_rows(row, read):
    lines = ['"Harbour at night', "a fox", 'a record of 12"']
    assert read("p.tsv", "\n".join(map(row.format, ["Prompt", *lines]))) == lines


def test_a_quoted_cell_may_have_several_lines(read):
    assert (
        read("p.csv", 'id,prompt\n1,"a\nb"') == read("p.tsv", 'id\tprompt\n1\t"a\nb"') == ["a\nb"]
    )


def test_a_rows_own_settings(entries):
    table = "Prompt;seed;CFG;Negative Prompt;Top-K;top_p\na;41.0;7,5;blur;100;0.9\na;;;;;"
    own = {"seed": 41, "cfg_scale": 7.5, "negative_prompt": "blur", "top_k": 100, "top_p": 0.9}
    assert [entry.settings for entry in entries("p.csv", table)] == [own, {}]
    (entry,) = entries("p.jsonl", json.dumps({"prompt": "a", "seed": 2**64 - 1, "temperature": 0}))
    assert entry.settings == {"seed": 2**64 - 1, "temperature": 0}
    listed = entries("p.json", '{"cfg": 2, "prompts": ["a", {"text": "b", "cfg": 3}]}')
    assert [entry.settings for entry in listed] == [{"cfg_scale": 2}, {"cfg_scale": 3}]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.csv", "prompt,evaluation_seed,evaluation_guidance,neg_prompts\na,4,7,blur"),
        ("p.csv", "prompt,random_seed,CFG scale,negative text\na,4,7,blur"),
        ("p.json", '{"prompts": ["a"], "seeds": [4], "cfg": 7, "negative_prompts": ["blur"]}'),
    ],
)
def test_settings_under_other_names(name, text, entries):
    (entry,) = entries(name, text)
    assert entry.settings == {"seed": 4, "cfg_scale": 7, "negative_prompt": "blur"}


def test_lines_of_dashes_between_prompts_underline_no_title(read):
    assert read("p.txt", "a fox\n---\na barn\n---\na hat") == ["a fox", "a barn", "a hat"]


def test_an_entry_leads_back_to_its_source(entries):
    with pytest.warns(UserWarning, match="skipped"):
        found = entries("p.json", '["a", "", {"id": 12.0, "text": "b"}]')
    assert [entry[:3] for entry in found] == [("a", None, 0), ("b", 12, 2)]
    found = entries("p.csv", "item_id,text\n12.0,a\n\n007,b")
    assert [entry[:3] for entry in found] == [("a", "12", 0), ("b", "007", 1)]
    assert (
        entries("p.json", '{"k": {"prompt": "a"}, "text": {"prompt": "b"}}')[1].source_id == "text"
    )
    line = {"tag": "one", "include": [{"class": "cow"}], "prompt": "a cow", "annotations": [1]}
    assert [entry.record for entry in entries("p.jsonl", json.dumps(line))] == [line]


def test_a_folder_of_files(tmp_path):
    for name in ("10.txt", "2.txt", "._2.txt", "notes.pdf"):
        (tmp_path / name).write_text(f"from {name}\n")
    found = prompts.read_prompts(tmp_path, False)
    assert [entry[:3] for entry in found] == [("from 2.txt", "2", 0), ("from 10.txt", "10", 1)]
    for name in ("10.txt", "2.txt"):
        (tmp_path / name).write_text("a fox\na barn\n")
    with pytest.raises(BadValue, match="several lines"):
        prompts.read_prompts(tmp_path, False)


def test_a_count_is_spread_over_classes_and_images(entries):
    assert prompts.spread(range(1000), 500) == list(range(0, 1000, 2))
    assert prompts.spread("abcd", 10) == list("abcdabcdac")
    captions = [{"id": i, "image_id": 100 + i // 5, "caption": f"c{i}"} for i in range(20)]
    found = entries("coco.json", json.dumps({"annotations": captions}))
    chosen = prompts.spread(prompts.one_caption_an_image(found), 2)
    assert [entry[:3] for entry in chosen] == [("c0", 100, 0), ("c10", 102, 10)]


# The caps count from after the imports: 1 GB more, and 10 seconds more on the processor.
CAPPED = """
import resource, sys, time
from pathlib import Path
from lantern_decode.errors import BadValue
from lantern_decode.io.prompts import read_prompts

held = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**30,) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 10,) * 2)
for path in sys.argv[1:]:
    try:
        read_prompts(Path(path), False)
    except BadValue as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the caps are Linux's")
def test_limits_are_met_before_memory_or_time_runs_out(tmp_path):
    files = {
        "huge.txt": ("", "256 MB"),
        "deep.json": ("[" * 100_000 + "]" * 100_000, "64 levels"),
        "nested.jsonl": ('{"prompt": "a", "x":' + "[" * 64 + "1" + "]" * 64 + "}", "64 levels"),
        "lists.json": ("[" + "[]," * 11_000_000 + "[]]", "20,000,000 values"),
        "many.json": ("[" + "1," * 2_000_000 + "1]", "2,000,000 entries"),
        "many.jsonl": ('"a"\n' * 2_000_001, "2,000,000"),
        "many.txt": ("a\n" * 10_000_000, "2,000,000 lines"),
        "wide.csv": ("prompt" + ",x" * 4000 + "\na" * 100_000, "20,000,000 cells"),
        "long.txt": ("a " * 1_000_000, "100,000 characters"),
        "long.csv": ("id,prompt\n1," + "a " * 60_000, "100,000 characters"),
    }
    for name, (text, _) in files.items():
        (tmp_path / name).write_text(text)
    with (tmp_path / "huge.txt").open("wb") as file:
        file.truncate(6 * 2**30)  # sparse
    command = [sys.executable, "-c", CAPPED, *(tmp_path / name for name in files)]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    for line, (_, limit) in zip(printed.splitlines(), files.values(), strict=True):
        assert f"past the limit of {limit}" in line
