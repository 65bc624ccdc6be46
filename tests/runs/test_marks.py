"""After any everyday edits, a known file finds its account."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from dpkfc.experiment.assembly.accounts import ledger_of, subject_of
from dpkfc.experiment.assembly.reading import read
from dpkfc.privacy.accounting import Releases
from dpkfc.privacy.ledger import marks
from dpkfc.privacy.ledger.account import Entry
from dpkfc.privacy.ledger.marks import Marks
from dpkfc.privacy.ledger.store import Claim
from dpkfc.tasks.ledger import _subject
from tests.commands import config_of, data_of


def people(seed, count=3000):
    draw = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "record": [f"R{n}" for n in draw.choice(10**7, count, replace=False)],
            "age": draw.integers(18, 95, count),
            "sex": draw.choice(["f", "m"], count),
            "creatinine": draw.lognormal(0, 1, count).round(5),
            "cost": draw.uniform(100, 90_000, count).round(2),
            "ill": draw.choice(["no", "yes"], count),
        }
    )


def renamed(frame, _):
    return frame.set_axis([f"{name}_new" for name in frame], axis=1)


EDITS = {
    "sort": lambda x, n: x.sort_values(x.columns[n % x.shape[1]]),
    "shuffle": lambda x, n: x.sample(frac=1, random_state=n)[x.columns[::-1]],
    "filter": lambda x, n: x.iloc[n % 3 :: 3] if len(x) > 60 else x,
    "extract": lambda x, n: x.sample(20, random_state=n),
    "add rows": lambda x, n: pd.concat([x, x.sample(len(x) // 4, random_state=n)]),
    "derive": lambda x, n: x.assign(**{f"derived_{n}": np.arange(len(x)) * n % 11}),
    "drop": lambda x, n: x.drop(columns=x.columns[n % x.shape[1]]),
    "rename": renamed,
    "round": lambda x, n: x.round(n % 2),
}
FORMATS = {
    "csv": lambda x, path: x.to_csv(path, index=False),
    "tsv": lambda x, path: x.to_csv(path, sep="\t"),
    "txt": lambda x, path: x.to_csv(path, sep=";", decimal=",", index=False),
    "jsonl": lambda x, path: x.to_json(path, orient="records", lines=True),
    "parquet": lambda x, path: x.to_parquet(path, index=False),
}


def table_at(path, home):
    return config_of("dataset=csv", [f"dataset.path={path}", f"ledger_root={home / 'ledger'}"])


def charged(home, frame):
    frame.to_csv(home / "known.csv", index=False)
    config = table_at(home / "known.csv", home)
    entry = Entry.of("first", [Releases(5.0, 1.0, 1)], 1e-5, zero_out=False)
    ledger_of(config).reserve(Claim(_subject(config), [entry]))
    return home


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return charged(tmp_path_factory.mktemp("marks"), people(0))


def is_known(frame, home, suffix="csv"):
    FORMATS[suffix](frame, path := home / f"edited.{suffix}")
    config = table_at(path, home)
    return bool(ledger_of(config).accounts_of(_subject(config)))


@settings(max_examples=100)
@given(
    edits=st.lists(st.tuples(st.sampled_from([*EDITS]), st.integers(0, 9)), max_size=3),
    suffix=st.sampled_from([*FORMATS]),
)
def test_an_edited_file_finds_its_account(home, edits, suffix):
    frame = people(0)
    for name, number in edits:
        frame = EDITS[name](frame, number)
    assert is_known(frame, home, suffix)


def test_other_people_under_other_headings_do_not(home):
    assert not any(is_known(renamed(people(seed), 0), home) for seed in range(1, 6))
    assert is_known(people(1), home)  # the headings leave it in doubt


@pytest.mark.parametrize("kind", [int, "w{}".format])
def test_a_table_of_short_values_is_known_after_three_edits(tmp_path, kind):
    def table(seed):
        return pd.DataFrame(np.random.default_rng(seed).integers(30, size=(2000, 7))).add_prefix(
            "c"
        )

    charged(tmp_path, known := table(0).map(kind))
    part = renamed(known[table(0).c0 > 20], 0)
    assert is_known(part.iloc[:, 1:], tmp_path)
    assert is_known(part.assign(derived=table(1).c0), tmp_path)
    assert is_known(renamed(table(2).map(kind), 0), tmp_path) == (kind is not int)


def test_a_count_of_the_rows_joins_nobody(tmp_path):
    charged(tmp_path, pd.DataFrame({"serial": range(20_000), "a": np.arange(20_000) % 7}))
    assert not is_known(
        pd.DataFrame({"row": range(25_000), "b": np.arange(25_000) % 5 + 9}), tmp_path
    )


def test_plain_columns_are_known_without_their_names(home):
    assert is_known(renamed(people(0)[["age", "sex"]].sort_values("age"), 0), home)


@pytest.mark.parametrize("scale", [1, 3.7])
def test_arrays_of_some_columns_are_known_even_when_scaled(home, scale):
    frame = people(0)
    np.savez(path := home / f"{scale}.npz", x=frame[["cost"]] * scale, y=frame.ill == "yes")
    config = config_of("dataset=npz", [f"dataset.path={path}", f"ledger_root={home / 'ledger'}"])
    assert ledger_of(config).accounts_of(subject_of(config, read(config).source))


def test_an_account_that_keeps_only_a_sample_still_knows_an_extract(tmp_path, monkeypatch):
    monkeypatch.setattr(marks, "MOST_HASHES", 2000)
    charged(tmp_path, people(0))
    assert is_known(renamed(people(0).tail(100), 0), tmp_path)
    assert not is_known(renamed(people(1), 0), tmp_path)


def test_pictures_are_found_among_arrays_of_the_same_pixels(tmp_path):
    x, y = (
        np.random.default_rng(0).integers(256, size=(20, 5, 5), dtype=np.uint8),
        np.arange(20) % 2,
    )
    np.savez(tmp_path / "a.npz", x=x, y=y)
    for number, image in enumerate(x):
        (folder := tmp_path / "pictures" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(folder / f"{number}.png")
    sizes = "dataset.height=5 dataset.width=5 dataset.channels=1"
    arrays, pictures = (
        Marks.of(data_of(config_of(options, [f"dataset.path={tmp_path / name}"])).marks)
        for options, name in (
            ("dataset=npz", "a.npz"),
            (f"dataset=image_folder {sizes}", "pictures"),
        )
    )
    assert arrays.resembles(pictures)
