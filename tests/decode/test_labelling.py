import logging
from types import SimpleNamespace

import pytest
from PIL import Image

from lantern_decode.errors import BadValue
from lantern_decode.training.labelling import label_images


def write_images(folder, names):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.new("L", (2, 2)).save(folder / name)


def labels(folder, classes=10, **options):
    """With no classes, the model reads captions."""

    def check(prompt):
        if classes and prompt >= classes:
            raise BadValue(f"label {prompt} is too high")

    model = SimpleNamespace(labels=classes, check=check)
    return [label for _, label in label_images(folder, model, **options)]


def test_ways_to_label(tmp_path):
    write_images(tmp_path, ["2/a.png", "2/b.png"])
    assert labels(tmp_path) == [2, 2]
    (tmp_path / "2/a.txt").write_text("one\r\n", "utf-8-sig")
    with pytest.raises(BadValue, match="b.png has no caption"):
        labels(tmp_path, 0)
    (tmp_path / "2/b.txt").write_text("two")
    assert labels(tmp_path, 0) == ["one", "two"]
    assert labels(tmp_path) == [2, 2]
    table = "File Name;text;label;long;seed\n2/b.png;x;1;xx;n/a\n\n2/a.png;y;7;yy\n"
    (tmp_path / "metadata.csv").write_text(table)
    assert labels(tmp_path, 0) == ["y", "x"]
    assert labels(tmp_path, 0, column="long") == ["yy", "xx"]
    with pytest.raises(BadValue, match="a.png: label 7"):
        labels(tmp_path, 3)


def test_stated_labels_outrank_folders_or_are_refused(tmp_path):
    for folder, label in (("0", "5"), ("1", "2")):
        write_images(tmp_path, [f"{folder}/a.png"])
        (tmp_path / folder / "a.txt").write_text(label)
    assert labels(tmp_path) == [5, 2]
    write_images(tmp_path, ["1/b.png"])
    with pytest.raises(BadValue, match="5 by its .txt and 0 by its folder"):
        labels(tmp_path)


def test_a_table_counts_wherever_it_lies(tmp_path):
    names = ["000/a.png", "000/b.png", "001/c.png", "001/d.png"]
    write_images(tmp_path / "train", names)
    rows = [f"{name},{label}" for name, label in zip(names, [7, 8, 7, 8], strict=True)]
    table = tmp_path / "train/metadata.csv"
    table.write_text("\n".join(["file_name,label", *rows]))
    assert labels(tmp_path) == [7, 8, 7, 8]
    write_images(tmp_path, ["val/000/e.png"])
    with pytest.raises(BadValue, match="e.png has no label"):
        labels(tmp_path)
    (tmp_path / "val/Metadata.jsonl").write_text('{"file_name": "000/e.png", "label": 4}')
    assert labels(tmp_path) == [7, 8, 7, 8, 4]
    (tmp_path / "metadata.tsv").write_text("file_name\tlabel\nval/000/e.png\t5")
    with pytest.raises(BadValue, match="a second label"):
        labels(tmp_path)


@pytest.mark.filterwarnings("ignore:.*no images that Pillow reads")
@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("labels.csv", "image,label\n0/a.png,7\n1/b.png,8"),
        ("labels.csv", "id,Label\na,7\nb,8"),
        ("val.txt", "0/a.png 7\r\n1/b.png 8\r\n"),
        ("0/a.json", '{"class_id": 7}'),
        ("0/a.cls", "7"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*are no images")
def test_labels_in_another_file_are_not_overruled(name, text, tmp_path):
    write_images(tmp_path, ["0/a.png", "1/b.png"])
    (tmp_path / "notes.csv").write_text("day,count\nmonday,2")
    (tmp_path / "boxes.txt").write_text("a.png\t0\t10\t63\t58")  # as in Tiny ImageNet
    (tmp_path / "1/b.json").write_text('{"width": 2}')
    assert labels(tmp_path) == [0, 1]
    (tmp_path / name).write_text(text)
    with pytest.raises(BadValue, match=f"{name} or the folders"):
        labels(tmp_path)


@pytest.mark.parametrize(
    ("folders", "classes", "expected"),
    [
        ("train/3 train/7 val/3 val/7", 10, [3, 7, 3, 7]),
        ("data/train/3 data/train/7", 10, [3, 7]),
        ("Train/cat Train/dog val2017/dog", 2, [0, 1, 1]),
        ("n0144/images n0216/images", 2, [0, 1]),
        ("3/indoors 3/outdoors 7/indoors", 10, [3, 3, 7]),
        ("0_cat 1_dog", 10, [0, 1]),
        ("bus train", 2, [0, 1]),
        ("val/bus val/car val/train", 3, [0, 1, 2]),
        ("0/2023 1/2024", 10, [0, 1]),
        ("class_1 class_2", 2, [0, 1]),
        ("bag/indoor bag/outdoor coat/indoor hat/outdoor", 3, [0, 0, 1, 2]),
        ("Bag Sneaker", 10, "2 named classes and the model has 10"),
        ("batch0 batch1", 10, "2 named classes"),
        ("a b c", 2, "3 named classes"),
        ("Bag Boot Coat Dress Pullover Sandal Shirt Sneaker Top Trouser", 10, "Fashion-MNIST"),
        ("bags boots coats dresses hats sandals shirts sneakers tops trousers", 10, "Fashion"),
        pytest.param(" ".join(f"bird{chr(0x4E00 + n)}" for n in range(1000)), 1000, "ids", id="1k"),
        ("train unsorted", 10, "has no label"),
        ("3 7 unsorted", 10, "not all numbers"),
        ("3_cat 7_dog", 10, "3_cat would be class 0"),
        ("train val", 10, "has no label"),
        ("0/3 1/3", 10, "could be the class"),
        ("monday/cat monday/dog friday/cat", 10, "could be the class"),
    ],
)
def test_folders_give_the_right_labels_or_none(folders, classes, expected, tmp_path, caplog):
    write_images(tmp_path, [f"{folder}/a.png" for folder in folders.split()])
    if isinstance(expected, str):
        with pytest.raises(BadValue, match=expected):
            labels(tmp_path, classes)
    else:
        with caplog.at_level(logging.INFO, "lantern_decode"):
            assert labels(tmp_path, classes) == expected
        assert caplog.messages[-1].endswith(f" is {expected[-1]}")
