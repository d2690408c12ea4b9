import json

import pytest

from lantern_decode.io.prompts import read_prompts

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


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("cp1252", "\r")],
)
def test_as_people_save_them(name, encoding, newline, tmp_path):
    (tmp_path / name).write_text(FILES[name], encoding, newline=newline)
    assert read_prompts(tmp_path / name, False) == PROMPTS


def test_a_tsv_that_never_quotes(tmp_path):
    (tmp_path / "p.tsv").write_text('Prompt\tNote\n"OPEN" on a door\t\na 5" nail\t\n')
    assert read_prompts(tmp_path / "p.tsv", False) == ['"OPEN" on a door', 'a 5" nail']


@pytest.mark.parametrize(
    ("name", "text"), [("p.txt", "3\n0\n"), ("p.json", "[3, 0]"), ("p.csv", "text,label\nx,3\ny,0")]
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
        ("p.json", b'["a", null]', "entry 2"),
    ],
)
def test_bad_files(name, data, message, tmp_path):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_prompts(tmp_path / name, False)
