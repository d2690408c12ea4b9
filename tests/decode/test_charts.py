import itertools
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from matplotlib.backends.backend_agg import FigureCanvasAgg
from PIL import Image

from lantern_decode.evaluation import charts, report, sheet
from lantern_decode.evaluation.rows import Estimate, Row

PLAIN = {"draft": "none", "rule": "exact"}
BOUNDED = {"draft": "corrected", "drafter": "ab12cd", "nodes": 16, "rule": "bounded", "k": 100}


def row(method, x=1.0, y=2.0):
    figures = {"tokens_a_step": Estimate(x, 0.01), "speed_up": Estimate(x**0.5, 0.02)}
    figures |= {"distance": Estimate(y, 0.3), "seconds": Estimate(1)}
    by_depth = [] if method == PLAIN else [(1 - 1 / x) ** depth for depth in range(1, 9)]
    return Row(method, figures, {}, by_depth, (np.tri(4, 6) * (1 - 1 / x)).tolist())


def crowd():
    """Rows that share a point, rows that nearly do, and one far away that squeezes the rest."""
    rows = [row(PLAIN), row(BOUNDED | {"rule": "$mine$@12", "k": None}, 4, 90)]
    rows += [row({"draft": "recall", "nodes": n, "rule": "exact"}, 2) for n in range(2, 9)]
    for draft, rule, budget in itertools.product(
        ["corrected", "static"], ["bounded", "lantern"], [1, 4]
    ):
        method = BOUNDED | {"draft": draft, "rule": rule, "budget": budget / 10}
        rows.append(row(method, 2 + budget / 50 + len(draft) / 100, 2 + budget / 9))
    return report.in_order(rows)


@pytest.fixture
def figures(monkeypatch):
    saved = []
    monkeypatch.setattr(charts, "save_figure", lambda figure, _: saved.append(figure))
    return saved


def assert_apart(figure, texts):
    canvas = FigureCanvasAgg(figure)
    canvas.draw()
    boxes = [text.get_window_extent(canvas.get_renderer()) for text in texts]
    assert not any(a.overlaps(b) for a, b in itertools.combinations(boxes, 2))
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)


def test_names():
    method = BOUNDED | {"budget": 0.4}
    assert report.name(method) == "corrected, drafter, 16 nodes, bounded, k 100, delta 0.4"
    assert report.name(PLAIN) == "plain decoding"
    method |= {"draft": "../Mine@9f", "rule": "lantern++", "budget": 2.5}
    assert report.slug(method) == "Mine-drafter-16-nodes-lanternpp-k-100-ratio-2.5"
    rows = [row(PLAIN), row(BOUNDED), row(BOUNDED | {"drafter": "ef34"})]
    assert report.numbered_names(rows)[2].startswith("3. corrected, drafter ef34, 16 nodes")
    assert "\n| 3 | corrected | ef34 |" in report.table(rows, "FD")


def test_crowded_points_have_numbers_apart_and_the_color_of_their_rule(figures):
    rows = crowd()
    charts.trade_off(None, rows, "FD")
    (figure,) = figures
    (key,) = figure.legends
    for axis in figure.axes:
        assert [text.get_text() for text in axis.texts] == [str(n + 1) for n in range(len(rows))]
    assert_apart(figure, [*figure.axes[0].texts, *figure.axes[1].texts, *key.texts])
    rules = [each.method["rule"] for each in rows]
    colors = [handle.get_color() for handle in key.legend_handles]
    assert len(set(zip(rules, colors, strict=True))) == len(set(rules)) == len(set(colors))


def test_acceptance_has_titles_apart_and_one_scale(figures):
    charts.acceptance(None, crowd()[:10])
    (figure,) = figures
    titles = [axis.title for axis in figure.axes if axis.get_title()]
    names = figure.axes[0].get_yticklabels()
    assert len(titles) == len(names) == 9 and names[0].get_text().startswith("2. ")
    assert_apart(figure, titles + names)
    scales = {(x.get_clim(), x.get_cmap().name) for axis in figure.axes for x in axis.images}
    assert scales == {((0, 1), "viridis")}


def test_a_sheet_shows_the_same_images_of_each_row(tmp_path):
    def decode(tokens):  # an image's red is its number, and its green is its row's
        return (tokens / 127.5 - 1)[:, :, None, None].expand(-1, 3, 48, 96)

    model = SimpleNamespace(labels=0, device="cpu", image_size=lambda: (48, 96), decode=decode)
    prompts = [f"a long caption {'w' * 40} {n % 16}" for n in range(32)]
    tokens = [torch.tensor([[n, green, 7] for n in range(32)]) for green in (50, 150)]
    rows = [row(PLAIN), row(BOUNDED), row(BOUNDED | {"nodes": 32})]
    sheet.of_sweep(tmp_path / "s.png", model, prompts, rows, [tokens[0], None, tokens[1]])
    pixels = np.array(Image.open(tmp_path / "s.png")).reshape(-1, 3)
    cells = pixels[(pixels[:, 2] == 7) & (pixels[:, 1] > 7), :2]
    shown = list(dict.fromkeys(map(tuple, cells.tolist())))
    assert shown == [(n, green) for green in (50, 150) for n in range(0, 16, 2)]
    assert len(cells) == 16 * 48 * 96
