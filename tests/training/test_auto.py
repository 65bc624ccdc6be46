"""Settings that follow from the noise, and the metrics that show whether they worked."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics as oracle
from torch import nn

import dpkfc
from dpkfc.experiment.assembly.assemble import assemble, build_model
from dpkfc.experiment.assembly.devices import CPU
from dpkfc.experiment.assembly.objective import stretched
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.runs.progress import no_better_than_a_constant
from dpkfc.models.trainable import head_of
from dpkfc.options import flatten
from dpkfc.privacy.schedule import Schedule
from dpkfc.training import auto
from dpkfc.training.metrics import of_classes, of_numbers
from dpkfc.training.rehearsal import tolerated_noise
from dpkfc.training.sizes import batch_and_epochs
from tests.commands import QUICK, config_of, data_of, result_of, run, train, weights_of
from tests.layers import small_cnn, small_images
from tests.oracle import cross_entropy
from tests.tables import ROLES, patients, write_table

TABLE = "dataset=csv dataset.path=x dataset.label=y"
AUTO = ("auto", "auto", "auto", "auto", "dp_sgd")


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("", AUTO),
        ("model=mlp lr=auto", AUTO),
        ("epochs=3 method=adadps", ("auto", "auto", "auto", 3, "adadps")),
        ("dataset.text=note", (*AUTO[:4], "dp_kfac_pink")),
        ("privacy=individual", ("auto", "auto", None, "auto", "dp_sgd")),
        ("task=tune", AUTO),
        ("model=distilbert dataset.text=note", (*AUTO[:4], "dp_kfac_pink")),
        ("optimizer=adam", AUTO),
        ("optimizer._target_=torch.optim.RMSprop optimizer.lr=0.5", (0.5, *AUTO[1:])),
        ("method=nonprivate", (*AUTO[:4], "nonprivate")),
    ],
)
def test_a_tables_defaults(overrides, expected):
    config = config_of(TABLE, overrides)
    assert (
        config.lr,
        config.clip,
        config.batch_size,
        config.epochs,
        config.method.name,
    ) == expected


@pytest.mark.parametrize(
    "data", [TABLE, f"{TABLE} model=mlp", f"{TABLE} task=tune", "dataset=mnist"]
)
@pytest.mark.parametrize("key", ["lr", "clip", "batch_size", "epochs", "kfac.damping", "kfac.rank"])
def test_an_override_changes_its_own_key_alone(data, key):
    usual, changed = (flatten(config_of(data, x).model_dump()) for x in ("", f"{key}=7"))
    assert changed == usual | {key: 7}


def test_the_rate_leaves_the_intended_noise_in_an_output(tmp_path):
    """With no gradient at all, the weights end as the noise alone."""
    table = write_table(tmp_path / "t.csv", patients())
    config = config_of(
        ROLES,
        table,
        "dataset.buckets.id=3000 dataset.ignore=[] epsilon=0.3 release=false "
        "privacy.accountant=rdp model=logreg",
    )
    assembly, data = assemble(config, read(config), CPU), data_of(config)
    rows = data.fetcher(data.train, CPU)
    assembly.fit(assembly.training, lambda x: (rows(x)[0], torch.full_like(x, -100)))
    probes = next(data.probes.draw(128, torch.Generator()))[0]
    row_norm = float((probes.square().sum(1) + 1).mean().sqrt())
    assert float(assembly.model[1].weight.detach().std()) * row_norm == pytest.approx(0.4, rel=0.1)


def test_a_bag_of_words_tolerates_more_noise_and_still_cuts_no_gradient(tmp_path):
    rows = [f"w{n} w{n % 7},{n % 2}" for n in range(600)]
    config = config_of(
        "dataset=csv dataset.text=note dataset.label=y dataset.classes=[0,1] method=dp_sgd "
        "text.features=3000 epsilon=0.3 release=false privacy.accountant=rdp",
        write_table(tmp_path / "t.csv", rows, "note,y"),
    )
    assembly, data = assemble(config, read(config), CPU), data_of(config)
    rows = data.fetcher(data.train, CPU)
    assembly.fit(assembly.training, lambda x: (rows(x)[0], torch.full_like(x, -100)))
    # A row with its bias has length sqrt(2), and so has the longest gradient in the two logits.
    assert float(assembly.model[1].weight.detach().std()) * 2**0.5 == pytest.approx(1, rel=0.1)
    assert assembly.training.gradient.plan.clipping.norm == 2
    assert assembly.config.loss == "stretched"


def test_the_stretched_loss_halves_the_rate_that_is_stable(tmp_path):
    table = write_table(tmp_path / "t.csv", [f"w{n},{n % 2}" for n in range(600)], "note,y")

    def rate(loss):
        config = config_of(
            "dataset=csv dataset.text=note dataset.label=y dataset.classes=[0,1] method=dp_sgd "
            f"noise_multiplier=0.01 release=false loss={loss}",
            table,
        )
        return assemble(config, read(config), CPU).config.lr

    assert (rate("null"), rate("plain")) == (1.9, 3.8)  # (1 + momentum) / (curvature x 2)


@given(chance=st.floats(0.001, 0.999))
def test_the_stretched_loss_fills_the_clip_norm_and_is_least_at_the_true_chance(chance):
    data = SimpleNamespace(
        objective="classification", classes=2, class_names=None, target_range=None
    )
    chances = torch.tensor([1 - chance, chance], dtype=torch.float64)
    logits = chances.log().repeat(2, 1).requires_grad_()
    (by_label,) = torch.autograd.grad(stretched(data)(logits, torch.arange(2)).sum(), logits)
    assert float(by_label.norm(dim=1).max()) == pytest.approx(2**0.5)
    assert (chances @ by_label).tolist() == pytest.approx([0, 0], abs=1e-12)


def test_the_stretched_loss_refuses_more_classes(tmp_path, capsys):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, QUICK, "loss=stretched")
    assert "is for two classes" in capsys.readouterr().err


def test_a_head_on_frozen_features_needs_no_rate(tmp_path):
    folder = train(
        tmp_path, QUICK, "model=scatter_linear lr=auto clip=auto epochs=10 batch_size=256"
    )
    assert result_of(folder)["test_accuracy"] > 0.75


@pytest.mark.parametrize(("optimizer", "rate"), [("sgd", 0.1), ("adam", 0.003)])
def test_a_network_without_noise_gets_the_usual_rate_whatever_epsilon_is(optimizer, rate):
    configs = [config_of(f"method=nonprivate optimizer={optimizer} epsilon={x}") for x in (1, 8)]
    one, other = (assemble(config, read(config), CPU) for config in configs)
    assert (one.config.lr, one.training.schedule) == (rate, other.training.schedule)


@pytest.mark.parametrize("dataset", ["npz", "image_folder"])
def test_own_arrays_and_images_need_no_settings(dataset):
    automatic = config_of(f"dataset={dataset} dataset.path=x")
    assert {automatic.lr, automatic.clip, automatic.batch_size, automatic.epochs} == {"auto"}


@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_network_learns_without_any_setting(tmp_path, optimizer):
    settings = "lr=auto clip=auto batch_size=auto epochs=auto kfac.probes=64 kfac.refresh_epochs=4"
    folder = train(tmp_path, f"optimizer={optimizer} wandb.mode=disabled", settings)
    assert result_of(folder)["test_accuracy"] > 0.8


def network():
    return nn.Sequential(nn.Linear(30, 60), nn.ReLU(), nn.Linear(60, 50))


OPTIMIZERS = {
    "sgd": lambda x: torch.optim.SGD(x, 1.0),
    "momentum": lambda x: torch.optim.SGD(x, 1.0, 0.9, 0.5),
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "disk": lambda x: dpkfc.DiSK(torch.optim.SGD(x, 1.0), gamma=None),
}


@pytest.mark.parametrize(
    ("name", "mechanism"), [*((name, None) for name in OPTIMIZERS), ("sgd", dpkfc.Bisr())]
)
def test_a_networks_rate_leaves_noise_that_moves_an_output_by_one(name, mechanism, monkeypatch):
    """With no gradient at all, the weights move by the noise alone."""
    monkeypatch.setattr(auto, "_MOST_HASTE", 1)  # the next test has that factor
    model, x = network(), torch.randn(1000, 30)
    before = model(x).detach()
    private = dpkfc.make_private(
        *(model, OPTIMIZERS[name](model.parameters()), lambda outputs, _: 0 * outputs[:, 0]),
        dataset_size=1000,
        batch_size=20,
        epochs=4,
        noise_multiplier=5.0,
        clip="auto",
        lr="auto",
        seed=0,
        mechanism=mechanism,
    )
    assert torch.equal(model(x), before)
    for batch in private.batches():
        private.step(x[batch], x[batch])
    assert float((model(x).detach() - before).square().mean().sqrt()) == pytest.approx(1, rel=0.25)


@pytest.mark.parametrize(
    ("name", "mean_noise", "kind", "factor"),
    [
        ("sgd", 1e-4, "fresh", 1),
        ("sgd", 1e-3, "fresh", 1.2),
        ("sgd", 1e-2, "fresh", 1.41),
        ("adam", 1e-4, "fresh", 1.41),
        ("adam", 1e-2, "pretrained", 1),
        ("adam", 1e-2, "bounded", 1),
    ],
)
def test_only_a_lagging_network_from_scratch_gets_a_higher_rate(name, mean_noise, kind, factor):
    model = nn.Sequential(nn.Linear(30, 300), nn.ReLU(), nn.Linear(300, 50))
    batch, steps = round(0.1 / mean_noise), 100  # the multiplier is 1
    model[0].bias.requires_grad_(kind != "pretrained")
    model.append(nn.Softmax(1) if kind == "bounded" else nn.Identity())
    optimizer = OPTIMIZERS[name](model.parameters())
    sizes = {"dataset_size": batch * steps, "batch_size": batch, "epochs": 1}
    dpkfc.make_private(
        model, optimizer, cross_entropy, **sizes, noise_multiplier=1.0, clip=0.1, lr="auto", seed=0
    )
    left = optimizer.param_groups[0]["lr"] * steps**0.5 * (0.1 / batch if name == "sgd" else 1)
    tolerated = tolerated_noise(model, dpkfc.WhiteNoise((30,)), 1.0)
    assert left / tolerated == pytest.approx(factor, rel=0.05)


def test_a_linear_layer_tolerates_what_its_rows_length_says():
    found = tolerated_noise(nn.Linear(99, 40), dpkfc.WhiteNoise((99,)), 1.0)
    assert found == pytest.approx(1 / 10, rel=0.08)


def test_bounded_outputs_get_a_usual_rate():
    assert tolerated_noise(network().append(nn.Softmax(1)), dpkfc.WhiteNoise((30,)), 1.0) == 0.2


def test_only_a_fresh_head_starts_from_zero():
    def head(model):
        config = config_of(f"model={model} trainable=head lr=auto")
        return head_of(build_model(config, data_of(config), CPU, False))[-1].weight

    assert not head("logreg").any()
    assert head("mlp").all()


def test_a_pretrained_networks_features_are_spared():
    model, source, x = network(), dpkfc.WhiteNoise((30,)), torch.randn(500, 30)
    model[0].weight.data /= 20  # features that a little noise swamps
    model[0].bias.data /= 20
    fresh = tolerated_noise(model, source, 1.0)
    model[2].bias.requires_grad_(False)
    spared, features = tolerated_noise(model, source, 1.0), model[:2](x).detach()
    for parameter in model[0].parameters():
        parameter.data += spared * torch.randn_like(parameter)
    assert spared < fresh / 10
    assert float((model[:2](x).detach() - features).norm() / features.norm()) == pytest.approx(
        0.7, rel=0.15
    )


def automatic(model, optimizer=None, **options):
    settings = dict.fromkeys(("lr", "clip", "batch_size", "epochs"), "auto") | options
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 123.0, 0.9)
    loss_fn = nn.CrossEntropyLoss(reduction="none")
    return dpkfc.make_private(model, optimizer, loss_fn, dataset_size=2000, epsilon=3.0, **settings)


@pytest.mark.parametrize("model", [nn.Linear(30, 3), network()])
def test_the_api_needs_no_setting_and_a_scheduler_works_on_top(model):
    x = torch.randn(2000, 30)
    y, private = x[:, :3].argmax(1), automatic(model, seed=0)
    (rate,), group = private.base_rates, private.optimizer.param_groups[0]
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        private.optimizer, lambda n: 1 - n / private.steps / 2
    )
    for batch in private.batches():
        private.step(x[batch], y[batch])
        scheduler.step()
    assert group["lr"] == pytest.approx(rate / 2)
    assert (model(x).argmax(1) == y).float().mean() > 0.85


def test_the_api_says_what_auto_lacks():
    model, images = small_cnn(), small_images(3)
    with pytest.raises(dpkfc.UsageError, match="need probes"):
        automatic(model)
    for probes in (images, tuple(x[:0] for x in images)):
        assert automatic(model, example=probes).base_rates[0] < 100
    with pytest.raises(dpkfc.UsageError, match="and not RMSprop"):
        automatic(model, torch.optim.RMSprop(model.parameters()), example=images)
    torch.optim.lr_scheduler.StepLR(optimizer := torch.optim.SGD(model.parameters()), 1)
    with pytest.raises(dpkfc.UsageError, match="Make it after"):
        automatic(model, optimizer, example=images)


@given(st.integers(1, 10**9), st.floats(0.01, 100), st.booleans())
def test_suggested_sizes_make_a_schedule_of_bounded_length(units, epsilon, is_convex):
    sizes = batch_and_epochs(units, "auto", "auto", epsilon, 1e-5, is_convex)
    assert 60 <= Schedule.for_epochs(units, *sizes).steps <= 2000
    assert batch_and_epochs(units, "auto", 3, epsilon, 1e-5, is_convex)[1] == 3
    assert batch_and_epochs(units, 1, "auto", epsilon, 1e-5, is_convex)[0] == 1


@pytest.mark.parametrize(("accuracy", "words"), [(0.49, "too sure"), (0.44, "More rows")])
def test_an_overconfident_model_is_told_from_one_that_has_learnt_nothing(accuracy, words):
    scores = {"log_loss": 1.8, "constant_log_loss": 1.4, "constant_accuracy": 0.435}
    result = {f"test_{name}": x for name, x in (scores | {"accuracy": accuracy}).items()}
    assert words in no_better_than_a_constant(result)


def test_a_model_that_is_no_better_than_a_constant_is_named(tmp_path, capsys):
    table = write_table(tmp_path / "t.csv", patients())
    run(tmp_path, QUICK, ROLES, table, "lr=1e3 noise_multiplier=1e3 dataset.classes=[no,yes]")
    assert "no better than a constant" in capsys.readouterr().err
    run(tmp_path, QUICK, ROLES, table, "epochs=auto model=mlp")
    assert "no better" not in capsys.readouterr().err


def test_metrics_are_scikit_learns():
    logits, labels = torch.randn(500, 2), (torch.rand(500) < 0.8).long()
    chance, event = logits.double().softmax(1)[:, 0].numpy(), labels.numpy() == 0
    order = np.argsort(chance)
    groups = np.split(order, [51, *range(101, 500, 50)])
    expected = {
        "auc": oracle.roc_auc_score(event, chance),
        "pr_auc": oracle.average_precision_score(event, chance),
        "log_loss": oracle.log_loss(event, chance),
        "brier": oracle.brier_score_loss(event, chance),
        "calibration_error": sum(abs((chance - event)[rows].sum()) for rows in groups) / 500,
        "constant_log_loss": oracle.log_loss(event, np.full(500, event.mean())),
        "constant_brier": oracle.brier_score_loss(event, np.full(500, event.mean())),
        "expected_events": chance.sum(),
    }
    found = of_classes(logits, labels)
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    guess, truth = torch.randn(2, 99, 1).double()
    found = of_numbers(guess, truth)
    scores = oracle.root_mean_squared_error, oracle.mean_absolute_error, oracle.r2_score
    assert [found[x] for x in ("rmse", "mae", "r2")] == pytest.approx(
        [f(truth, guess) for f in scores]
    )


@pytest.mark.parametrize(("clip", "is_cancelled"), [(0.1, True), (100.0, False)])
def test_class_weights_that_clipping_cancels_are_named(clip, is_cancelled, recwarn):
    model, x, y = nn.Linear(3, 2), torch.randn(8, 3), torch.randint(2, (8,))
    loss = nn.CrossEntropyLoss(torch.tensor([1.0, 9.0]), reduction="none")
    plan = {"dataset_size": 8, "batch_size": 8, "epochs": 2, "noise_multiplier": 1.0, "clip": clip}
    private = dpkfc.make_private(model, torch.optim.SGD(model.parameters(), 0.1), loss, **plan)
    for _ in private.batches():
        private.step(x, y)
    assert (
        sum("cancels the loss's class weights" in str(x.message) for x in recwarn) == is_cancelled
    )


def damping_of(training):
    return training.gradient.preconditioning.preconditioner.trace_damping


@pytest.mark.parametrize(
    ("overrides", "multiple"),
    [
        ("model=logreg lr=auto", 30),
        ("model=mlp lr=auto clip=auto", 10),
        ("model=logreg lr=auto kfac.trace_damping=0", 0),
        ("model=logreg lr=2", 30),
    ],
)
def test_the_damping_follows_the_noise_unless_it_is_stated(overrides, multiple):
    config = config_of("noise_multiplier=3 steps=16 batch_size=100 kfac.probes=8", overrides)
    found = damping_of(assemble(config, read(config), CPU).training)
    assert found == (multiple and pytest.approx(multiple * 3 / (100 * 16**0.5), rel=0.03))


@pytest.mark.parametrize(
    ("options", "expected"), [({"lr": "auto"}, 0.6), ({"users": range(100)}, 0.6), ({}, None)]
)
def test_the_damping_follows_the_noise_in_python(options, expected):
    model, kfac = nn.Linear(4, 3), dpkfc.Kfac(dpkfc.WhiteNoise((4,)))
    sizes = {"dataset_size": 100, "batch_size": 25, "epochs": 4, "clip": 0.3, "noise_multiplier": 2}
    optimizer, loss = torch.optim.SGD(model.parameters(), 1), nn.CrossEntropyLoss(reduction="none")
    private = dpkfc.make_private(model, optimizer, loss, preconditioner=kfac, **sizes, **options)
    assert damping_of(private) == expected


@pytest.mark.parametrize("key", ["lr", "clip"])
def test_typing_the_value_that_auto_chose_changes_nothing(tmp_path, key):
    rows = [f"w{n % 7} v{n % 2} u{n % 5},{n % 2}" for n in range(300)]
    notes = write_table(tmp_path / "notes.csv", rows, "note,y")
    command = "dataset=csv dataset.label=y dataset.text=note text.features=64 release=false"
    command += " noise_multiplier=2 steps=4 kfac.probes=16 wandb.mode=disabled"
    chosen = train(tmp_path / "a", command, notes)
    typed = train(tmp_path / "b", command, notes, f"{key}={result_of(chosen)[key]}")
    torch.testing.assert_close(weights_of(typed), weights_of(chosen), rtol=0, atol=0)
