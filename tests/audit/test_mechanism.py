import pytest
import torch

import dpkfc
from dpkfc import registry
from dpkfc.audit import bounds, canaries, neighbours
from dpkfc.audit.mechanism import mechanism
from dpkfc.errors import UsageError
from dpkfc.experiment.config.compose import Composer
from dpkfc.tasks.audited import AuditedRun
from tests.audit import faults
from tests.audit.audits import SMALL, failed, finding_of
from tests.commands import ONE_OF_EACH_KIND, PLUGINS, config_of, data_of

METHODS = sorted(Composer([PLUGINS]).files.options("method"))
GAUSSIAN_STEP = "noise_multiplier=1 epochs=1 method=dp_sgd"
TRUE_EPSILON = 4.3772


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "engine"),
    [
        *((method, "one_pass") for method in METHODS),
        *((method, "opacus") for method in (*ONE_OF_EACH_KIND, "dp_fedavg_kfac")),
    ],
)
def test_no_method_is_refuted(method, engine):
    finding = finding_of(
        SMALL, f"model=cnn batch_size=32 epochs=0.3 method={method} engine={engine}"
    )
    assert finding.refutations() == []
    if method in ("nonprivate", "dp_kfac_oracle"):
        assert finding.epsilon_claimed is None
    else:
        assert not failed(finding)
        assert 0.6 * finding.epsilon_claimed < finding.bound(0.05)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        "release=true",
        "optimizer=disk averaging=0.5 kfac.repeat=true",
        "optimizer=adamw clipping=automatic augment.views=2",
        "precision=bfloat16 model=mlp physical_batch_size=100",
        "model=scripted plugins.mine=my_parts dataset=blobs batch_size=64",
        "model=scatter_linear method=dp_kfac_private kfac.directions=32",
        "batch_size=1 epochs=0.03",
    ],
)
def test_other_options_are_not_refuted(options):
    finding = finding_of(SMALL, options)
    assert finding.refutations() == []
    (sensitivity,) = (check for check in finding.checks if check.name == "gradient sensitivity")
    assert sensitivity.measured == pytest.approx(0.1, rel=1e-3)


@pytest.mark.parametrize(
    ("fault", "check", "raises_the_bound"),
    [
        (faults.half_the_noise, "gradient noise deviation", True),
        (faults.preconditioning_after_clipping, "gradient sensitivity", True),
        (faults.a_factor_from_the_private_batch, "preconditioner's change with the batch", True),
        (faults.one_parameter_unclipped, "gradient sensitivity", True),
        (faults.noise_reused_across_steps, "gradient noise correlation across steps", True),
        (faults.twice_the_sampling_rate, "gradient sampling rate", True),
        (faults.one_parameter_without_noise, "gradient noise deviation", True),
        (
            faults.one_draw_for_both_halves_of_a_weight,
            "gradient noise correlation within a step",
            False,
        ),
        (faults.one_step_without_noise, "gradient noise deviation, a step", False),
        (faults.one_weight_without_noise, "gradient noise deviation, a weight", False),
        (faults.one_row_in_every_batch, "draws of the most drawn row", False),
        (faults.shuffled_batches, "rows shared by two batches", False),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_planted_fault_is_caught(monkeypatch, fault, check, raises_the_bound):
    fault(monkeypatch)
    finding = finding_of(SMALL)
    assert check in failed(finding)
    assert finding.refutations()
    assert finding.refutations()[0].startswith("epsilon is at least") == raises_the_bound


def test_banded_noise_is_refuted_once_a_row_is_in_two_parts(monkeypatch):
    options = SMALL, "privacy=banded privacy.bands=4 epochs=5"
    sound = finding_of(*options)
    assert not sound.refutations()
    assert not failed(sound)
    assert 0.6 * sound.epsilon_claimed < sound.bound(0.05)
    faults.one_row_in_two_parts(monkeypatch)
    planted = finding_of(*options)
    assert failed(planted) == {"parts of one row"}
    assert planted.refutations()


@pytest.mark.parametrize("method", ["dp_kfac_private", "dp_kfac_fitted"])
def test_a_private_factor_is_measured_too(monkeypatch, method):
    sound = finding_of(SMALL, f"method={method}")
    (sensitivity,) = (check for check in sound.checks if check.name == "factor sensitivity")
    assert 0.9 < sensitivity.measured <= 1
    assert not failed(sound)
    faults.half_the_noise_on_a_private_factor(monkeypatch)
    found = failed(finding_of(SMALL, f"method={method}"))
    assert found == {"factor noise deviation", "factor noise deviation, a step"}


@pytest.mark.parametrize(
    ("fault", "options", "check"),
    [
        (faults.the_biases_noise_reused, "epochs=10", "gradient noise correlation in a weight"),
        (
            faults.a_private_factors_noise_reused,
            "method=dp_kfac_private trainable=all",
            "factor noise correlation across steps",
        ),
        (
            faults.a_late_factor_from_the_private_batch,
            "batch_size=64",
            "preconditioner's change with the batch",
        ),
        (faults.an_adapter_unclipped, "model=mlp trainable=lora", "gradient sensitivity"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_that_hides_at_first_is_caught(monkeypatch, fault, options, check):
    fault(monkeypatch)
    assert check in failed(finding_of(SMALL, options))


def test_a_users_probes_that_read_a_private_statistic_are_caught():
    @registry.probes.register("private_mean")
    def private_mean(config, data):
        mean = data.prepare(data_of(config).train.inputs).mean(0)
        return dpkfc.PublicData(mean + torch.rand(64, *data.shape, generator=torch.Generator()))

    finding = finding_of(SMALL, "method.probes=private_mean")
    assert failed(finding) == {"preconditioner's change with the data set"}
    assert finding.refutations() == ["the step depends on private rows that are not paid for"]


def test_a_method_that_ignores_its_seed_cannot_be_paired():
    @registry.probes.register("unseeded")
    def unseeded(config, data):
        return dpkfc.PublicData(torch.randn(16, *data.shape))

    with pytest.raises(UsageError, match="two steps from one seed differ"):
        finding_of(SMALL, "method.probes=unseeded")


def test_a_run_without_noise_has_the_highest_bound():
    assert finding_of(SMALL, "method=nonprivate").bound(0.05) == bounds.MOST_EPSILON


def test_the_bound_on_an_unsampled_gaussian_step_is_tight():
    finding = finding_of(SMALL, GAUSSIAN_STEP, "model=mlp batch_size=1454")
    assert finding.epsilon_claimed == pytest.approx(TRUE_EPSILON, abs=1e-3)
    assert 3.9 <= finding.bound(0.05) <= TRUE_EPSILON


@pytest.mark.slow
def test_over_200_seeds_the_bound_keeps_its_confidence(monkeypatch):
    """Only the search for the worst canary is cut short, since here all are as bad."""
    monkeypatch.setattr(
        neighbours, "worst_cases", lambda subject: canaries.worst_cases(subject)[:1]
    )
    tiny = "dataset=random_images dataset.size=100 dataset.side=4 batch_size=100"
    config = config_of(SMALL, GAUSSIAN_STEP, tiny)
    seeded = (config.model_copy(update={"seed": seed}) for seed in range(200))
    found = torch.tensor(
        [mechanism(AuditedRun(run, torch.device("cpu"))).bound(0.05) for run in seeded]
    )
    assert (found > TRUE_EPSILON).sum() <= 10
    assert found.median() > 3


@pytest.mark.parametrize("method", ["dp_kfac_pink", "dp_kfac_private release=true"])
@pytest.mark.parametrize(
    "privacy",
    [
        "plrv",
        "tree",
        "tree privacy.k=20 privacy.honaker=false privacy.accountant=rdp",
        "bisr",
        "shuffle",
        "individual epochs=20 batch_size=null",
    ],
)
def test_no_mechanism_is_refuted(privacy, method):
    finding = finding_of(SMALL, f"method={method} privacy={privacy}")
    assert finding.refutations() == []
    assert 0.6 * finding.epsilon_claimed < finding.bound(0.05)


@pytest.mark.parametrize(
    ("privacy", "fault", "check"),
    [
        ("plrv", faults.half_the_noise, "gradient noise deviation"),
        ("bisr", faults.correlated_noise_at_the_scale_of_one_step, "gradient noise deviation"),
        ("bisr", faults.a_new_order_for_bisr, "sensitivity of the run, in clips"),
        ("tree", faults.a_tree_charged_like_its_leaves, "sensitivity of the run, in clips"),
        (
            "individual epochs=20 batch_size=null privacy.share=0.5",
            faults.a_filter_that_forgets,
            "sensitivity of the run, in clips",
        ),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_fault_in_another_mechanism_is_caught(monkeypatch, privacy, fault, check):
    fault(monkeypatch)
    assert check in failed(finding_of(SMALL, f"privacy={privacy}"))
