"""Columns without a role are found from noisy counts, which the run pays for."""

import json
import math
import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import torch
import yaml
from scipy import stats

from dpkfc.data.source import Source
from dpkfc.data.tables import discovery
from dpkfc.data.tables.cells import Cells
from dpkfc.data.tables.columns import Categories, content_of
from dpkfc.data.tables.roles import Roles
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.finding import find
from dpkfc.privacy.accounting import Releases, compose
from dpkfc.privacy.guarantee import Guarantee
from dpkfc.privacy.histograms import noisy_counts
from dpkfc.privacy.noise import GaussianNoise
from dpkfc.privacy.streams import Streams
from tests.commands import config_of, data_of, folders, result_of, run, train, weights_of
from tests.tables import VISIT_COLUMNS, VISITS, visits, write_table


@pytest.fixture
def table(tmp_path):
    return write_table(tmp_path / "visits.csv", visits(), VISIT_COLUMNS)


def roles_of(folder):
    return yaml.safe_load((folder / "roles.yaml").read_text())


def noisy_sum(noise, seed):
    planned = Releases(noise, 1.0, 1)
    return Guarantee({"": (planned,)}, 1e-5, "rdp").noisy_sum(planned, 1, Streams.create(seed))


@pytest.mark.slow
def test_a_path_and_a_label_give_a_calibrated_model(tmp_path, table, capsys, monkeypatch):
    # Now and then the noise lifts the bin past a range's end, which only widens the range.
    monkeypatch.setattr("dpkfc.privacy.streams.secrets.token_bytes", random.Random(0).randbytes)
    folder = train(tmp_path / "out", VISITS, table)
    roles, result, output = roles_of(folder), result_of(folder), capsys.readouterr()
    assert roles["classes"] == ["no", "yes"]
    assert roles["categories"] == {"ward": ["=1+1", "east", "west"]}
    assert roles["ignore"] == ["id", "name"]
    assert roles["ranges"]["age"] == pytest.approx([20, 90], abs=12)
    assert (
        "2020"
        < roles["dates"]["seen"][0]
        < "2021-07"
        < "2022-06"
        < roles["dates"]["seen"][1]
        < "2024"
    )
    assert "column id has another value in most rows" in output.err
    assert "a constant" in output.out
    assert "labels are unprotected" not in output.err
    assert 2.99 < result["epsilon"] <= 3
    assert "the columns' roles that were not stated" in (folder / "privacy.md").read_text()
    assert result["test_auc"] > 0.72
    assert result["test_log_loss"] < 0.93 * result["test_constant_log_loss"]
    assert result["test_expected_events"] == pytest.approx(result["test_observed_events"], rel=0.3)

    again = train(tmp_path / "again", VISITS, table, [f"dataset.roles={folder / 'roles.yaml'}"])
    assert not (again / "roles.yaml").exists()
    assert "whose weights or roles this one uses" in (again / "privacy.md").read_text()
    schemas = [json.loads((x / "schema.json").read_text()) for x in (folder, again)]
    assert schemas[0] == schemas[1]
    assert result_of(again)["ledger"]["runs"] == 2
    assert result_of(again)["ledger"]["delta"] == pytest.approx(1.01e-5)


def test_discovery_and_its_threshold_are_inside_the_budget(table):
    plan = find(config_of(VISITS, table, "epsilon=1")).plan
    first, second = plan.discovery
    assert first.failure == pytest.approx(1e-7)
    gaussians = plan.own_releases[0], Releases(first.noise_multiplier, 1.0, 1), second
    assert 0.999 < 0.02 + compose(gaussians, 0.99e-5, "rdp").epsilon <= 1  # with the count


def test_counts_get_the_noise_that_is_charged():
    weights, failure = [1.0, 1.0, 2.0], 0.03
    found = noisy_counts([np.ones(100_000)] * 3, weights, noisy_sum(5.0, 0), failure)
    assert sum(x.counts.std() ** -2 for x in found) == pytest.approx(5.0**-2, rel=0.02)
    for noisy in found:
        assert noisy.deviation == pytest.approx(noisy.counts.std(), rel=0.02)
        assert (noisy.counts > noisy.threshold).mean() == pytest.approx(failure / 3, rel=0.15)
        assert noisy.threshold == pytest.approx(stats.norm.isf(failure / 3, 1, noisy.deviation))


@pytest.mark.parametrize("cell", ["", "7", "-1e300", "2020-02-03", "west", "zebra", "0.5", "true"])
def test_one_row_moves_each_columns_counts_by_at_most_one(tmp_path, monkeypatch, cell):
    """Later rounds depend on earlier ones, so both files are given the same noisy counts."""
    rows = [
        f"{n % 7},{n / 9},{'ab'[n % 2]},{n % 3 or 'x'},2021-01-{1 + n % 28},{n % 2}"
        for n in range(400)
    ]
    seen = []

    def recording(histograms, *arguments):
        seen.append(histograms)
        return noisy_counts(histograms, *arguments)

    monkeypatch.setattr(discovery, "noisy_counts", recording)
    for name, extra in (("without", []), ("with", [",".join([cell] * 5 + ["1"])])):
        path = write_table(tmp_path / f"{name}.csv", rows + extra, "a,b,c,d,e,ill")
        data = data_of(config_of(VISITS, path, "dataset.test_share=0"))
        data.discovery.run(data.train, 400, [noisy_sum(0.0, 0)] * 2, 1e-7)
    for before, after in zip(seen[:2], seen[2:], strict=True):
        for ours, theirs in zip(before, after, strict=True):
            # A bin that the row has opened holds 1, and only the threshold can show it.
            opened = len(theirs) - len(ours)
            assert opened in (0, 1)
            assert theirs.sum() - opened - ours.sum() in (0, 1)


@pytest.mark.parametrize("epsilon", [3, 1000])
def test_what_one_row_alone_holds_is_never_exported(tmp_path, epsilon):
    rows = [*visits(1500), "x,987654.5,Zebra,1871-03-04,n,4321.5,unicorn"]
    path = write_table(tmp_path / "visits.csv", rows, VISIT_COLUMNS)
    folder = train(tmp_path / "out", VISITS, path, f"epsilon={epsilon} dataset.test_share=0")
    run(tmp_path, "task=export", [f"task.model={folder}", f"task.output={tmp_path / 'shipped'}"])
    text = b"".join(x.read_bytes() for x in (tmp_path / "shipped").iterdir()).lower()
    assert not [x for x in (b"zebra", b"unicorn", b"987654", b"4321.5", b"1871-") if x in text]
    roles = roles_of(folder)
    assert max(roles["ranges"]["age"] + roles["ranges"]["weight"]) <= 128
    assert roles["dates"]["seen"][0] > "2014"
    assert result_of(folder)["subject"]["noisy_rows"] == pytest.approx(1501, abs=100)


def test_a_resumed_run_keeps_its_roles_and_never_draws_them_again(tmp_path, table, capsys):
    folder = train(tmp_path, VISITS, table)
    roles, weights = roles_of(folder), {k: x.clone() for k, x in weights_of(folder).items()}
    (folder / "roles.yaml").write_text("edited: by the user")
    (folder / "model.safetensors").unlink()
    assert train(tmp_path, VISITS, table) == folder
    torch.testing.assert_close(weights_of(folder), weights, rtol=0, atol=0)
    stored = json.loads((folder / "discovery.json").read_text())["roles"]
    assert stored | {"format_version": 2, "cost": roles["cost"]} == roles

    (folder / "discovery.json").unlink()
    (folder / "result.json").unlink()
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, VISITS, table)
    assert "lost its discovery.json" in capsys.readouterr().err


def test_nothing_is_discovered_in_a_dry_run_or_past_the_budget(tmp_path, table, capsys):
    run(tmp_path, VISITS, table, "dry_run=true")
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, VISITS, table, "dataset.budget=1")
    assert "discovered" not in capsys.readouterr().out
    assert not folders(tmp_path)


def test_a_label_too_rare_to_be_found_becomes_the_other_class(tmp_path):
    rows = [f"{n % 50},{'yes' if n % 100 == 0 else 'no'}" for n in range(1500)]
    folder = train(tmp_path, VISITS, write_table(tmp_path / "t.csv", rows, "age,ill"), "epsilon=1")
    assert result_of(folder)["class_names"] == ["no", "other"]


def test_a_column_that_gives_the_label_away_is_named(tmp_path):
    rows = [f"{row},{row.endswith('yes') * 3}" for row in visits(600)]
    with pytest.warns(UserWarning, match="column") as caught:
        data_of(config_of(VISITS, write_table(tmp_path / "t.csv", rows, VISIT_COLUMNS + ",drug")))
    named = {str(x.message).split()[1]: "give it away" in str(x.message) for x in caught}
    assert named == {"drug": True, "id": False, "name": False}


def test_regression_finds_its_range_and_its_coefficient(tmp_path, table, capsys):
    options = "dataset.label=weight dataset.objective=regression epochs=auto model=logreg"
    result = result_of(folder := train(tmp_path, VISITS, table, options))
    assert 2.8 < result["test_rmse"] < 4
    assert result["test_constant_rmse"] == pytest.approx(math.hypot(35 / 12**0.5, 3), rel=0.1)
    largest = json.loads((folder / "details.json").read_text())["coefficients"][0]
    assert (largest["feature"], largest["per_unit"]) == ("age", pytest.approx(0.5, abs=0.1))
    run(tmp_path, "task=report")
    page = (folder.parent / "report" / "report.md").read_text()
    assert f"{result['test_rmse']:.3f}" in page
    assert "| weight | age |" in page


def test_roles_that_nobody_paid_for_are_refused_by_a_release_run(tmp_path, table, capsys):
    roles = train(tmp_path / "a", VISITS, table, "epochs=2 release=false") / "roles.yaml"
    with pytest.raises(SystemExit):
        run(tmp_path / "b", VISITS, table, [f"dataset.roles={roles}"])
    assert "found by a run without release=true" in capsys.readouterr().err


def test_a_discovery_that_the_noise_spoils_is_charged_alone_and_never_drawn_twice(
    tmp_path, table, capsys, monkeypatch
):
    def unlucky(histograms, weights, stage, failure):
        found = noisy_counts(histograms, weights, stage, failure)
        is_real = type(stage.noise) is GaussianNoise
        return [replace(x, counts=x.counts - 1e6 * is_real) for x in found]

    monkeypatch.setattr(discovery, "noisy_counts", unlucky)
    for expected in ("Only the count and the discovery",) * 2:
        with pytest.raises(SystemExit):
            run(tmp_path / "out", VISITS, table, "dataset.budget=3")
        assert expected in capsys.readouterr().err
    monkeypatch.setattr(discovery, "noisy_counts", noisy_counts)
    for path in [*tmp_path.glob("out/*/*/roles.yaml"), *tmp_path.glob("out/*/*/discovery.json")]:
        path.unlink()
    with pytest.raises(SystemExit):
        run(tmp_path / "out", VISITS, table)
    assert "has lost its discovery.json" in capsys.readouterr().err
    ledger = result_of(train(tmp_path / "again", VISITS, table, "epsilon=2.5"))["ledger"]
    assert (ledger["runs"], ledger["budget"]) == (2, 3)


def test_an_edited_roles_file_is_other_data(tmp_path, table):
    def fingerprint(text, name):
        (tmp_path / name).write_text(text)
        return data_of(config_of(VISITS, table, [f"dataset.roles={tmp_path / name}"])).fingerprint

    assert fingerprint("ranges: {age: [0, 1000]}", "a") != fingerprint(
        "ranges: {age: [18, 90]}", "b"
    )
    assert fingerprint("ranges: {age: [0, 9]}\nignore: [age]", "c") == fingerprint(
        "ignore: [age]", "d"
    )
    with pytest.raises(UsageError, match="it has ranges twice"):
        fingerprint("ranges: {age: [0, 99]}\nranges: {weight: [0, 99]}", "e")


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_a_row_that_brings_in_a_column_moves_no_other_row(tmp_path, suffix):
    def keys(name, note):
        rows = [{"age": n, "ill": n % 2} for n in range(300)] + [
            {"age": 1, "ill": 0, "": note}
        ] * bool(note)
        lines = ["age,ill,", *(f"{x['age']},{x['ill']},{x.get('', '')}" for x in rows)]
        if suffix == "jsonl":
            lines = [json.dumps(x).replace('""', '"note"') for x in rows]
        (path := tmp_path / f"{name}.{suffix}").write_text("\n".join(lines))
        return set(data_of(config_of(VISITS, [f"dataset.path={path}"])).train.keys.tolist())

    assert len(keys("without", "") ^ keys("with", "call back")) <= 1


def test_equal_keys_have_equal_features():
    texts = pa.array(["1", "01", "+1", "1,0", "1.000", "1000", "true", "0", "2"])
    cells = Cells(texts, Source(decimal="comma"))
    for listed in (("1", "2"), ("1", "1000"), ("false", "true")):
        slots = (column := Categories(listed, other=True)).encode(cells)[0]
        for keys in (content_of("x", None, cells), content_of("x", column, cells)):
            assert len({*zip(keys, slots, strict=True)}) == len({*keys})
    assert Categories(("1", "1000"), other=True).encode(cells)[0][:6].tolist() == [0, 0, 0, 0, 1, 1]


def test_an_empty_label_is_not_one_of_the_others(tmp_path):
    rows = [f"{n},{['yes', 'no', '', 'NA'][n % 4]}" for n in range(40)]
    table = write_table(tmp_path / "t.csv", rows, "age,ill")
    stated = (
        "dataset.classes=[yes] dataset.other=[ill] dataset.ranges.age=[0,40] dataset.test_share=0"
    )
    assert (
        data_of(config_of(VISITS, table, stated)).train.targets.tolist() == [0, 1, -100, -100] * 10
    )


def test_a_mistyped_column_is_not_left_in_the_model(table):
    with pytest.raises(UsageError, match=r"names wieght, .* Did you mean weight"):
        data_of(config_of(VISITS, table, "dataset.ignore=[id,wieght]"))


@pytest.mark.parametrize(
    ("form", "hint"),
    [("{} st", "read as words"), ("19{:02}0101", "dates")],
)
def test_numbers_that_discovery_would_lose_are_pointed_out(tmp_path, form, hint):
    rows = [f"{form.format(n % 99)},{n % 2}" for n in range(200)]
    with pytest.warns(UserWarning, match=f"column x .*{hint}"):
        data_of(config_of(VISITS, write_table(tmp_path / "t.csv", rows, "x,ill")))


@pytest.mark.parametrize("objective", ["classification", "regression"])
@pytest.mark.parametrize("later", [0, 1000])
def test_whatever_bin_the_noise_lifts_the_roles_can_be_used(
    tmp_path, monkeypatch, objective, later
):
    """Among hundreds of empty bins, one stands out by chance in about a column in sixty."""
    path = write_table(tmp_path / "t.csv", [f"n{n},{n % 2}" for n in range(40)], "name,ill")
    data = data_of(config_of(VISITS, path, f"dataset.objective={objective}"))

    def lifted(histograms, *arguments):
        found = noisy_counts(histograms, *arguments)
        if len(histograms[0]) > 4 * discovery._BINS:
            found[0].counts[place] += 10
        elif len(histograms) == 2:
            found[0].counts[-1] += later
        return found

    monkeypatch.setattr(discovery, "noisy_counts", lifted)
    kinds = set()
    for place in range(4 * discovery._BINS):  # noqa: B007 (`lifted` reads it)
        roles = Roles(**data.discovery.run(data.train, 40, [noisy_sum(0.0, 0)] * 2, 1e-7))
        assert ("name" in roles.columns()) != ("name" in roles.ignore)
        kinds |= {key for key in ("ranges", "dates", "ignore") if "name" in getattr(roles, key)}
    assert kinds == {"ranges", "dates", "ignore"}
