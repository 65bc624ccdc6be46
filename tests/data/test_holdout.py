"""Deleting a row changes each split by that row at most, in every reader."""

import json
from collections import Counter

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dpkfc import registry
from dpkfc.data import Data, Split
from dpkfc.data.holdout import held_by_content
from dpkfc.errors import UsageError
from dpkfc.experiment.config.compose import Composer
from dpkfc.experiment.config.grid import grid
from dpkfc.experiment.config.schema import BENCHMARKS
from tests.commands import PLUGINS, config_of, data_of, words
from tests.tables import ROLES, patients, write_table

COMPOSER = Composer([PLUGINS])
TABLE = "dataset=csv dataset.label=y dataset.ranges.x=[0,255]"


def frame(rows):
    return pd.DataFrame(rows, columns=["x", "y"])


def csv(rows, home):
    frame(rows).to_csv(home / "t.csv")  # with row numbers, which a deletion changes
    return f"{TABLE} dataset.ignore=[unnamed_1] dataset.path={home}/t.csv"


def parquet(rows, home):
    frame(rows).to_parquet(home / "t.parquet")
    return f"{TABLE} dataset.path={home}/t.parquet"


def texts(rows, home):
    (home / "t.jsonl").write_text("\n".join(json.dumps({"x": f"w{x}", "y": y}) for x, y in rows))
    return f"dataset=csv dataset.label=y dataset.text=x dataset.path={home}/t.jsonl"


def arrays(rows, home):
    np.savez(home / "t.npz", x=np.array([[x, 1.0] for x, _ in rows]), y=[y for _, y in rows])
    return f"dataset=npz dataset.path={home}/t.npz"


def images(rows, home):
    for number, (x, y) in enumerate(rows):
        (home / str(y)).mkdir(exist_ok=True)
        Image.new("L", (2, 2), x).save(home / str(y) / f"{number}.png")
    return f"dataset=image_folder dataset.height=2 dataset.width=2 dataset.path={home}"


def hub(rows, home):
    (home / "hf" / "lab--notes").mkdir(parents=True)
    frame([(f"w{x}", y) for x, y in rows]).to_parquet(home / "hf" / "lab--notes" / "train.parquet")
    options = "dataset.source=lab/notes dataset.text=x dataset.label=y dataset.test_split=null"
    return f"dataset=hf {options} data_root={home}"


def plugin(rows, home):
    np.save(home / "t.npy", np.array(rows))
    return f"dataset=pairs dataset.path={home}/t.npy"


def splits(overrides):
    (point,) = grid(COMPOSER, words(overrides, "validation=0.25 public_share=0.25"))
    config = COMPOSER.config(point)
    named = data_of(config).splits | {"public": data_of(config).public.train}
    return Counter(
        (name, x.numpy().tobytes(), int(y))
        for name, split in named.items()
        for x, y in zip(split.inputs, split.targets, strict=True)
    )


@pytest.mark.slow
@pytest.mark.parametrize("reader", [csv, parquet, texts, arrays, images, hub, plugin])
@settings(max_examples=12)
@given(values=st.sampled_from([2, 20, 256]), seed=st.integers(0, 99), place=st.integers(0, 79))
def test_deleting_a_row_moves_no_other(tmp_path_factory, reader, values, seed, place):
    draw = np.random.default_rng(seed)
    rows = [(int(draw.integers(values)), int(draw.integers(2))) for _ in range(80)]
    before = splits(reader(rows, tmp_path_factory.mktemp("before")))
    del rows[place]
    draw.shuffle(rows)
    after = splits(reader(rows, tmp_path_factory.mktemp("after")))
    assert (before.total(), (before - after).total(), (after - before).total()) == (80, 1, 0)


def test_equal_rows_are_shared_out_and_purposes_are_independent():
    keys = np.arange(4, dtype=np.uint64).repeat(5000)
    test, other = (held_by_content(keys, 0.2, 0, purpose).float() for purpose in ("test", "public"))
    assert test.view(4, -1).mean(1).tolist() == pytest.approx([0.2] * 4, abs=0.02)
    assert float((test * other).mean()) == pytest.approx(0.04, abs=0.006)


def test_the_split_follows_neither_the_ranges_nor_the_spelling(tmp_path):
    def held(rows, overrides="", **header):
        table = write_table(tmp_path / "t.csv", rows, **header)
        return data_of(config_of(ROLES, table, overrides)).test.keys.tolist()

    german = [row.upper().replace(",", ";").replace(".", ",") for row in patients()]
    plain = held(patients())
    assert plain == held(patients(), "dataset.ranges.age=[30,60]")
    assert plain == held(german, header="ID;Age;Dose;Ward;Ill")
    assert plain != held(patients(), "split_seed=1")


def test_stated_classes_fix_the_shape_and_the_order(tmp_path):
    table = write_table(tmp_path / "t.csv", [*patients(), "x,1,0.5,east,maybe"])
    found = data_of(config_of(ROLES, table))
    assert (found.class_names, found.labels_unprotected) == (("maybe", "no", "yes"), True)
    with pytest.warns(UserWarning, match="left out 1 rows .* 'maybe'"):
        stated = data_of(config_of(ROLES, table, "dataset.classes=[Yes,no]"))
    assert (stated.class_names, stated.labels_unprotected) == (("yes", "no"), False)
    assert torch.equal(stated.train.targets == 0, stated.train.inputs[:, 0, 1] > 0.01)
    assert len(stated.train) + len(stated.test) == 600
    for classes, message in (("[no,yse]", "'yse', where"), ("[no,No]", "each once")):
        with pytest.raises(UsageError, match=message):
            data_of(config_of(ROLES, table, f"dataset.classes={classes}"))


def test_only_public_data_counts_as_a_benchmark():
    built_in = {
        name
        for name in registry.datasets.names()
        if registry.datasets[name].__module__.startswith(("dpkfc", "functools"))
    }
    assert built_in - {"csv", "image_folder", "npz", "hf", "text"} == BENCHMARKS
    with pytest.raises(UsageError, match="is taken"):
        registry.datasets.register("mnist")(lambda request: Data(Split([], []), Split([], []), 2))
