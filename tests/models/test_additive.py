"""Curves and pairs, against their formula and from a raw file to its card."""

import itertools
import math
import re

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dpkfc
from dpkfc.data.tables.columns import Categories, Columns, Range
from dpkfc.models.additive import Curves
from tests.commands import config_of, run, train

RUN = "dataset=csv dataset.label=y dataset.objective=regression privacy.accountant=rdp"


@given(st.lists(st.floats(-50, 150), max_size=20), st.floats(-1, 1), st.booleans())
def test_the_features_follow_their_formula(quantiles, value, is_missing):
    numbers = Range(0, 100, quantiles=(*quantiles,)), Range(0, 1)
    curves = Curves(Columns({"a": numbers[0], "b": Categories(("x",)), "c": numbers[1]}))
    curves.follow_noise(1 / 1500)
    value = float(np.float32(value))
    row = [0, 1] if is_missing else [value, 0]
    row += [1, 0, 0.5, 0]
    knots = numbers[0].knots().astype(np.float32)
    ranks = np.interp(value, knots, np.linspace(0, 1, len(knots))), 0.75
    first, second = ([math.cos(math.pi * k * r) / k**0.75 / 2 for k in range(1, 25)] for r in ranks)
    first = [x * (not is_missing) for x in first]
    products = [a * b / 2 for a, b in itertools.product(first[:4], second[:4])]
    found = curves(torch.tensor([row]))[0].tolist()
    assert found == pytest.approx([*row, *first, *second, *products], abs=1e-4)


@pytest.mark.parametrize(("numbers", "width"), [(0, 2), (1, 28), (17, 2 + 17 * 26)])
def test_a_table_without_pairs(numbers, width):
    table = Columns({"x": Categories(("a",))} | {f"n{n}": Range(0, 1) for n in range(numbers)})
    assert Curves(table)(torch.zeros(3, table.width)).shape == (3, width)


def test_a_curve_and_a_pair_are_learnt_shipped_and_drawn(tmp_path):
    a, b, c = np.random.default_rng(0).uniform(-1, 1, (3, 6000)).round(3)
    frame = pd.DataFrame({"a": a, "b": b, "c": c, "y": 2 * a**2 + b * c})
    frame.to_csv(tmp_path / "t.csv", index=False)
    folder = train(
        tmp_path, RUN, "model=additive release=false", [f"dataset.path={tmp_path / 't.csv'}"]
    )
    run(
        tmp_path,
        "task=export task.allow_seeded=true",
        [f"task.model={folder}", f"task.output={tmp_path / 'out'}"],
    )
    model = dpkfc.load(tmp_path / "out")
    assert model.evaluate(frame)["r2"] > 0.9  # a line has 0
    assert 0.5 < float(model.module[0].trust) < 0.8
    card = (tmp_path / "out" / "README.md").read_text("utf-8")
    drawn = next(x for x in card.splitlines() if x.startswith("| a |")).split("|")
    curve = drawn[3].strip()
    assert min(curve[0], curve[-1]) >= "▆" > "▂" >= curve[12]
    assert float(drawn[5]) == pytest.approx(2, abs=0.5)
    strongest = re.search(r"effect, are b with c \((.*?)\)", card)
    assert float(strongest[1]) == pytest.approx(1 / 3, abs=0.1)
    run(tmp_path, "task=report")
    assert len([*(folder.parent / "report").glob("figures/*effects*.png")]) == 1


def test_other_data_is_refused(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, "model=additive")
    assert "needs a table" in capsys.readouterr().err


@pytest.mark.parametrize(("more", "model"), [("", "additive"), ("dataset.text=note", "logreg")])
def test_it_is_the_default_for_a_table_without_texts(more, model):
    assert config_of(RUN, "dataset.path=t.csv", more).model.name == model
