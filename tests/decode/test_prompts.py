import json
import re

import pytest

from lantern_decode.io import prompts
from lantern_decode.io.records import read_records

# A clean file is read without a word.
pytestmark = pytest.mark.filterwarnings("error", "ignore:.*is not UTF-8")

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
    "joined.csv": 'id,prompt\n1,"a café, at night"\nid,prompt\n2,"a sign: ""open"""\n3,12',
    "p.ndjson": FILES["p.jsonl"],
    "lines.json": FILES["p.jsonl"],
    "json.txt": FILES["p.json"],
    "list.jsonl": FILES["p.json"],
    "mjhq.json": json.dumps({f"a{i}": {"prompt": p} for i, p in enumerate(PROMPTS)}),
    "named.json": json.dumps({"version": 2, "prompts": PROMPTS}),
    "pandas.json": json.dumps({"id": [1, 2, 3], "Prompt": PROMPTS}),
    "columns.json": json.dumps({"n": dict(enumerate("abc")), "text": dict(enumerate(PROMPTS))}),
}


def entries(path, labelled=False, encoding=None):
    return prompts.to_entries(read_records(path, prompts.COLUMNS, encoding), labelled, path)


def read_prompts(*arguments, **options):
    return [entry.prompt for entry in entries(*arguments, **options)]


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [
        ("utf-8", "\n"),
        ("utf-8-sig", "\r\n"),
        ("utf-16", "\r\n"),
        ("cp1252", "\r"),
        ("utf-16-le", "\n"),
        ("utf-32", "\n"),
    ],
)
def test_as_people_save_them(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert read_prompts(tmp_path / name, False) == PROMPTS


def test_a_tsv_that_never_quotes(tmp_path):
    (tmp_path / "p.tsv").write_text('Prompt\tNote\n"OPEN" on a door\t\na 5" nail\t\n')
    assert read_prompts(tmp_path / "p.tsv", False) == ['"OPEN" on a door', 'a 5" nail']


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("p.txt", "3\n0\n"),
        ("p.json", "[3.0, 0]"),
        ("p.csv", "text,label\nx,3\ny,0"),
        ("p.txt", "3.0\n0.00E+00\n"),
        ("p.csv", "class,class_id\nfox,3\nbarn,0"),
        ("p.json", '{"prompt": ["a fox", "a barn"], "label": [3, 0]}'),
        ("p.csv", "id;Class\n1;3,00\n2;0"),
    ],
)
def test_labels(name, text, tmp_path):
    (tmp_path / name).write_text(text)
    assert read_prompts(tmp_path / name, True) == [3, 0]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("p.txt", b"\n \n", "no prompts"),
        ("p.txt", b"\x89PNG\r\n\x1a\n\0\0", "not a text file"),
        ("p.csv", b"id,title\n1,x\n", "no column named prompt"),
        ("p.csv", b"id,prompt\n1,a dog, asleep\n", "row 1 has more fields"),
        ("p.csv", b'id,prompt\n1,"a dog\n2,a cat\n', "cannot read"),
        ("p.json", b'["a", ', "cannot read"),
        ("p.jsonl", b'"a"\n\n{"text":\n', "line 3"),
        ("p.json", b'{"a": 1}', "JSON list"),
        ("p.json", b'["a", 1.5]', "entry 2"),
        ("p.json", b'[{"caption": ["a", "b"]}]', "entry 1 .* not one prompt"),
        ("p.csv", b"prompt,prompt\na,b", "more than one column"),
        ("p.txt", "a café\n\na dog".encode() + b"\x92s bone", "line 3 .* 0x92"),
        ("p.txt", "é\n".encode() + "a dog’s “bone”".encode("cp1252"), "line 2 .* 0x92"),
        ("p.txt", "海边的灯塔\n".encode() + b"caf\xe9", "line 2 .* 0xe9"),
        ("p.txt", "a cœur\n".encode() + b"a dog\x92s", "line 2 .* 0x92"),
        ("p.txt", "海\n".encode() + b"a dog\x92s", "line 2 .* 0x92"),
        ("p.txt", b'["a fox",\n"a barn', "line 2 is not JSON"),
        ("p.yaml", b"prompts:\n  - a fox", "markup"),
        ("p.txt", b"{\\rtf1\\ansi a fox}", "markup"),
        ("p.txt", b"<!DOCTYPE html><p>404", "markup"),
        ("p.txt", "海辺の灯台".encode("iso2022_jp"), "--encoding"),
        ("p.xlsx", b"PK\x03\x04\x14\0", "not a text file"),
    ],
)
def test_bad_files(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name, False)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("海边的灯塔", "gbk"),
        ("маяк на берегу моря", "cp1251"),
        ("海辺の灯台と赤いキツネ", "shift_jis"),
        ("a dog’s bone", "cp1252"),
        ("a café à Paris", "cp1252"),
        ("ein Plakat „Spaß“ für Kinder", "cp1252"),
        ("a sign saying “CAFÉ”", "cp1252"),
        ("«\xa0café\xa0»", "cp1252"),
        ("a fox ———— at a café", "cp1252"),
    ],
)
def test_a_guessed_encoding_is_shown(text, encoding, tmp_path):
    lines = ["a fox"] * 50_000 + [text]  # past what a detector would sample
    (tmp_path / "p.txt").write_text("\n".join(lines), encoding)
    with pytest.warns(UserWarning, match=f"line 50001 reads {re.escape(repr(text))}.*--encoding"):
        assert read_prompts(tmp_path / "p.txt") == lines


def test_an_encoding_that_cannot_be_known(tmp_path):
    (tmp_path / "p.csv").write_text("id,prompt\n1,a café", "mac_roman")
    with pytest.warns(UserWarning, match="--encoding"):
        read_prompts(tmp_path / "p.csv")
    assert read_prompts(tmp_path / "p.csv", encoding="mac_roman") == ["a café"]
    with pytest.raises(ValueError, match="line 2"):
        read_prompts(tmp_path / "p.csv", encoding="utf-8")
    (tmp_path / "p.csv").write_text("id,prompt\n1,a café", "utf-8-sig")  # a mark is not overruled
    assert read_prompts(tmp_path / "p.csv", encoding="mac_roman") == ["a café"]


@pytest.mark.parametrize(
    ("name", "text", "expected", "warning"),
    [
        ("p.csv", "Our set,\n\nid,prompt\n1,a\n2,b", "a b", "line 3 was taken as the header"),
        ("p.csv", "Prompts\nid,prompt\n1,a\n2,b", "a b", "line 2 was taken as the header"),
        ("p.csv", "Prompts,\nid,prompt\n1,a\n2,b", "a b", "line 2 was taken as the header"),
        ("p.txt", "Our set\nid\tprompt\n1\ta\n2\tb", "a b", "line 2 was taken as the header"),
        ("p.txt", "Prompt\na\nb", "a b", "taken as a header"),
        ("p.csv", "id,prompt\n1,a\n2,b\nTotal,2\n", "a b", "last row"),
        ("p.csv", "prompt,caption\na,x\n,b", "a b", "another column.*entry 2"),
        ("p.csv", "prompt,label\na,1\n,2\nb,3", "a b", "skipped.*entry 2"),
        ("p.json", '{"annotations": [{"caption": null}, {"caption": "a"}]}', "a", "entry 1"),
        ("p.json", '{"1.jpg": "a", "2.jpg": "b"}', "a b", "taken as ids"),
        ("p.json", '{"n": 2, "data": ["a", "b"]}', "a b", "'data' was taken"),
        ("p.txt", "cafÃ©", "café", "repaired"),
        ("p.jsonl", '"a\\ud83d"', "a\ufffd", "repaired"),  # half of an emoji
        ("p.csv", "prompt,negative_prompt\na,\nb,blur", "a b", "not read.*entry 2"),
        ("p.txt", "1\ta", "1\ta", "whole line"),
        ("p.tsv", 'prompt\n"a\nb\n12"', '"a b 12"', "read as text"),
        ("p.csv", 'id,prompt\n1,"a\nb"', "a\nb", "join several lines"),
        ("p.tsv", 'id\tprompt\n1\t"a\nb"', "a\nb", "join several lines"),
    ],
)
def test_what_was_assumed_is_said(name, text, expected, warning, tmp_path):
    (tmp_path / name).write_text(text, "utf-8")
    with pytest.warns(UserWarning, match=warning):
        assert read_prompts(tmp_path / name) == expected.split(" ")


@pytest.mark.parametrize("row", ["{}\tx", "1\t{}"])
def test_stray_quotation_marks_do_not_join_rows(row, tmp_path):
    lines = ['"Harbour at night', "a fox", 'a record of 12"']
    (tmp_path / "p.tsv").write_text("\n".join(map(row.format, ["Prompt", *lines])))
    assert read_prompts(tmp_path / "p.tsv") == lines


@pytest.mark.parametrize(("name", "header"), [("p.txt", ""), ("p.csv", "prompt\n")])
def test_a_prompt_is_not_taken_for_a_header(name, header, tmp_path):
    lines = ["a poster, text, red", "a fox, snow, night", "[photo] a barn", "text"]
    (tmp_path / name).write_text(header + "\n".join(lines))
    assert read_prompts(tmp_path / name) == lines


@pytest.mark.parametrize(
    "text", ["a fox\nlogo,text\nbarn,red", '["Neon" sign]', '{"Open"} sign', '["Neon"] sign\na fox']
)
def test_prompts_that_only_resemble_a_table_or_json(text, tmp_path):
    (tmp_path / "p.txt").write_text(text)
    assert read_prompts(tmp_path / "p.txt") == text.split("\n")


def test_one_json_line_is_one_entry(tmp_path):
    (tmp_path / "p.jsonl").write_text('{"prompt": "a fox", "annotations": [1, 2]}')
    assert read_prompts(tmp_path / "p.jsonl") == ["a fox"]


@pytest.mark.parametrize(
    "text",
    [
        "id, prompt\n1, a fox",
        "id,prompt\n1,a fox, red",
        "prompts:\n- a fox",
        "1. a fox\n2. a barn",
        "# Mine\na fox",
        "['a fox', 'a barn']",
        "{'prompt': 'a fox'}",
        'a barn\n"a fox, red"',
    ],
)
def test_lines_that_look_like_more_than_prompts_are_pointed_out(text, tmp_path):
    (tmp_path / "p.txt").write_text(text)
    with pytest.warns(UserWarning, match="each whole line"):
        assert read_prompts(tmp_path / "p.txt") == text.split("\n")


def test_a_folder_that_holds_a_list_is_pointed_out(tmp_path):
    (tmp_path / "p.txt").write_text("a fox\na barn\n")
    with pytest.warns(UserWarning, match="p.txt with its several lines"):
        assert read_prompts(tmp_path) == ["a fox\na barn"]


def test_a_folder_of_files(tmp_path):
    for name in ("10.txt", "2.txt", "._2.txt", "notes.pdf"):
        (tmp_path / name).write_text(f"from {name}\n")
    assert [entry[:2] for entry in entries(tmp_path)] == [
        ("from 2.txt", "2"),
        ("from 10.txt", "10"),
    ]


def test_a_count_is_spread_over_classes_and_images(tmp_path):
    assert prompts.spread(range(1000), 500) == list(range(0, 1000, 2))
    assert prompts.spread("abcd", 10) == list("abcdabcdac")
    captions = [{"id": i, "image_id": 100 + i // 5, "caption": f"c{i}"} for i in range(20)]
    (tmp_path / "coco.json").write_text(json.dumps({"annotations": captions}))
    chosen = prompts.spread(prompts.one_caption_an_image(entries(tmp_path / "coco.json")), 2)
    assert [entry[:2] for entry in chosen] == [("c0", 100), ("c10", 102)]
