"""A researcher's own parts are swept, recorded, audited and reported like ours."""

import csv
import json
import shutil

import dp_accounting
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpkfc
from dpkfc.engine.clipping import clipping_of
from dpkfc.experiment.assembly.finding import find
from dpkfc.experiment.config.identity import settings
from dpkfc.privacy.accounting import Releases, compose
from dpkfc.privacy.streams import Streams
from tests.audit.audits import records
from tests.commands import (
    PLUGINS,
    QUICK,
    config_of,
    finish,
    folders,
    metrics_of,
    result_of,
    run,
    start,
    train,
    weights_of,
)

MINE = ["-cd", PLUGINS], QUICK
EXTRAS = *MINE, "model=optioned"


def configured(*overrides):
    return config_of(QUICK, "model=optioned", *overrides, folders=[PLUGINS])


@pytest.mark.slow
def test_a_short_plugin_is_swept_audited_and_reported(tmp_path):
    files = PLUGINS / "my_method.py", PLUGINS / "method" / "gentle.yaml"
    assert sum(len(path.read_text().splitlines()) for path in files) < 60
    run(tmp_path, *MINE, "-m method=gentle method.power=0.1,0.25 clipping_options.knee=2")
    found = {result_of(x)["settings"].get("method.power"): x for x in folders(tmp_path)}
    assert found.keys() == {0.1, None}  # a default stays out of the id
    assert result_of(found[0.1])["settings"]["clipping_options.knee"] == 2
    assert "(soft)" in (found[0.1] / "privacy.md").read_text()
    assert not torch.equal(*(weights_of(folder)["1.weight"] for folder in found.values()))

    run(tmp_path, *MINE, "task=audit method=gentle method.power=0.1")
    (record,) = records(tmp_path)
    assert not record["refuted"]
    assert 2 < record["epsilon_lower_bound"] < 3

    run(tmp_path, "task=report")
    assert "gentle (method.power=0.1)" in (tmp_path / "default/report/report.md").read_text()


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("method=gentle method.powr=1", "Did you mean method.power"),
        ("method=gentle method.power=-1", "greater than or equal to 0"),
        ("method.power=1", "unknown key method.power"),
        ("clipping_options.knee=1", "unknown key clipping_options.knee"),
        ("privacy.law=x", "unknown key privacy.law"),
        ("clipping=sofd", "nothing is registered as 'sofd'"),
        ("loss=smoothed loss_options.share=much", "valid number"),
    ],
)
def test_options_are_typed(overrides, message):
    with pytest.raises(dpkfc.UsageError, match=message):
        configured(overrides)


def test_an_options_declared_type_decides_how_it_is_read_and_recorded(tmp_path):
    found = settings(configured("model.drop_path=0.5 model.context=8 model.tag=007"))
    assert [found[f"model.{key}"] for key in ("drop_path", "context", "tag")] == [0.5, 8, "007"]
    assert settings(configured("model.chatty=true")) == settings(configured())
    one, other = (settings(configured(f"model.search_path=/secret/{x}")) for x in "ab")
    assert one != other
    assert "secret" not in json.dumps(one)

    for name, text in (("a", "1"), ("copy", "1"), ("b", "2")):
        (tmp_path / name).write_text(text)
    a, copy, b = (settings(configured([f"model.start={tmp_path / x}"])) for x in ("a", "copy", "b"))
    assert a == copy != b


def test_a_loss_a_metric_and_a_schedule_of_ones_own(tmp_path):
    own = "metrics=[top_k] metric_options.k=1 lr_schedule=polynomial lr_schedule_options.degree=2"
    plain = train(tmp_path / "plain", *EXTRAS, own, "calibrate=false")  # as under a stated loss
    result = result_of(plain)
    assert result["test_top_k"] == pytest.approx(result["test_accuracy"])
    assert metrics_of(plain)[-1]["lr"] == pytest.approx(result["lr"] / result["steps"] ** 2)
    for share, same in ((0, True), (0.5, False)):
        other = train(
            tmp_path / f"{share}", *EXTRAS, own, f"loss=smoothed loss_options.share={share}"
        )
        assert torch.equal(weights_of(other)["1.weight"], weights_of(plain)["1.weight"]) == same
    run(tmp_path / "plain", "task=report")
    with (plain.parent / "report" / "runs.csv").open() as file:
        assert float(next(csv.DictReader(file))["test_top_k"]) == result["test_top_k"]


def test_a_schedule_scales_each_groups_own_rate(tmp_path):
    overrides = "optimizer=still_bias public_share=0.2 public_phase.steps=2 calibrate=false"
    weights = weights_of(train(tmp_path, *EXTRAS, overrides))
    assert not weights["1.bias"].any()
    assert weights["1.weight"].abs().max() > 1 / 8  # where it can start


@pytest.mark.slow
def test_an_edited_plugin_is_noticed(tmp_path):
    shutil.copytree(PLUGINS, mine := tmp_path / "mine")
    command = ["-cd", mine], QUICK, "method=gentle"
    assert "has changed" not in finish(start(tmp_path, *command))
    (mine / "my_method.py").write_text((mine / "my_method.py").read_text().replace("0.25", "0.3"))
    for sweep in ("", "-m"):
        assert "my_method.py has changed" in finish(start(tmp_path, *command, sweep))


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda norm, clip: 1.001 * clip / norm, "longer than clip"),
        (lambda norm, clip: -2 * clip / norm, "longer than clip"),
        (lambda norm, clip: norm * torch.nan, "longer than clip"),
        (lambda norm, clip: norm**0 if norm < clip else clip / norm, "torch.where"),
        (lambda norm, clip: torch.rand(()) * clip / norm, "one norm at a time"),
    ],
)
def test_a_rule_that_breaks_its_bound_is_refused_before_any_data(rule, message):
    with pytest.raises(dpkfc.UsageError, match=message):
        clipping_of(1.0, rule)


def test_a_rule_is_checked_at_every_step():
    slack = [1.0]
    model, x, y = nn.Linear(3, 2), torch.randn(8, 3), torch.randint(2, (8,))
    private = dpkfc.make_private(
        model,
        torch.optim.SGD(model.parameters(), 1.0),
        nn.CrossEntropyLoss(reduction="none"),
        dataset_size=8,
        batch_size=8,
        epochs=3,
        noise_multiplier=1.0,
        clip=1.0,
        clipping=lambda norm, clip: slack[0] * clip / norm,
    )
    batches = private.batches()
    private.step(x[next(batches)], y)
    slack[0], before = 1.5, model.weight.clone()
    with pytest.raises(dpkfc.UsageError, match="step was not taken"):
        private.step(x[next(batches)], y)
    assert torch.equal(model.weight, before)
    assert private.state_dict()["settings"]["clipping"] == {"norm": 1.0, "style": "<lambda>"}


@given(st.lists(st.floats(0, width=32) | st.just(float("nan")), min_size=2, max_size=9))
def test_a_rule_cannot_see_other_examples_or_pass_the_bound(values):
    norms = torch.tensor(values)
    clipping = clipping_of(2.0, lambda norm, clip: clip / norm.max())
    weights = clipping.weights(norms)
    assert torch.equal(weights[1:], clipping.weights(norms[1:]))
    assert ((weights.double() * norms).nan_to_num(0) <= 2).all()
    assert not weights[~norms.isfinite()].any()


def test_a_noise_of_ones_own_has_its_law_and_its_event(tmp_path):
    overrides = "privacy=own batch_size=null epochs=4 release=true calibrate=false"
    plan = find(configured(overrides)).plan
    event = dp_accounting.dp_event.ZCDpEvent(4 * 0.5 / plan.noise_multiplier**2)
    assert 2.999 < dp_accounting.rdp.RdpAccountant().compose(event).get_epsilon(1e-5) <= 3
    plan.noise(Streams.create(0)).add_to([noise := torch.zeros(200_000)], 0)
    scaled = noise / (plan.noise_multiplier * plan.clipping.norm)
    assert float((scaled > 2).float().mean()) == pytest.approx(0.1192, abs=0.003)

    parent = train(tmp_path / "a", *EXTRAS, overrides)
    assert "ZCDpEvent" in (parent / "privacy.md").read_text()
    child = result_of(
        train(
            tmp_path / "b",
            *EXTRAS,
            "release=true epsilon=5 privacy=gaussian",
            [f"parent.path={parent}"],
        )
    )
    assert child["epsilon"] == pytest.approx(5, abs=0.01)
    assert 5 <= child["epsilon_total"] < 5.2


def test_a_sampled_event_is_accounted_as_dp_accounting_does():
    one = dp_accounting.LaplaceDpEvent(2.0)
    whole = dp_accounting.SelfComposedDpEvent(dp_accounting.PoissonSampledDpEvent(0.1, one), 50)
    expected = dp_accounting.pld.PLDAccountant().compose(whole).get_epsilon(1e-5)
    releases = (Releases.of_event(one, 0.1, 50),)
    assert expected <= compose(releases, 1e-5).epsilon < 1.02 * expected
    assert compose(releases, 1e-5, "rdp").epsilon > expected


@pytest.mark.slow
def test_an_audit_refutes_a_false_event_and_no_true_one(tmp_path, capsys):
    audit = *EXTRAS, "task=audit privacy=own audit.steps=16"
    run(tmp_path, *audit, "privacy.law=normal")
    run(tmp_path, *audit)
    assert "cannot test noise" in capsys.readouterr().err
    assert [record["refuted"] for record in records(tmp_path)] == [False, False]
    with pytest.raises(SystemExit, match="1"):
        run(tmp_path, *audit, "privacy.law=normal privacy.boast=2")


def test_a_rule_that_turns_gradients_round_is_still_filtered():
    model, x, y = nn.Linear(3, 2), 99 * torch.randn(8, 3), torch.randint(2, (8,))
    private = dpkfc.make_private(
        model,
        torch.optim.SGD(model.parameters(), 0.0),
        nn.CrossEntropyLoss(reduction="none"),
        dataset_size=8,
        batch_size=8,
        epochs=10,
        noise_multiplier=1.0,
        clip=1.0,
        clipping=lambda norm, clip: -(clip / norm).clamp(max=1),
        mechanism=dpkfc.Individual(0.2),
    )
    for _ in private.batches():
        private.step(x, y)
    assert float(private.gradient.filter.spent.max()) == pytest.approx(2, abs=1e-4)
