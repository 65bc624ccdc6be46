import pytest
from hypothesis import given
from hypothesis import strategies as st

from dpkfc.cli import main
from dpkfc.errors import UsageError
from dpkfc.experiment.config.compose import Composer
from dpkfc.experiment.config.grid import grid
from dpkfc.experiment.config.identity import Fingerprints, run_id
from dpkfc.experiment.config.schema import Config
from dpkfc.options import GROUPS, keys_of
from tests.commands import PLUGINS, config_of, words

DATA = Fingerprints("data")


def id_of(*parts):
    return run_id(config_of(*parts), DATA)


@pytest.mark.parametrize(
    ("overrides", "lr"),
    [
        ("", "auto"),
        ("model=posterior", 0.03),
        ("method=dp_fedavg", 0.3),
        ("method=dp_fedavg optimizer=adam", 0.01),
        ("method=nonprivate experiment=paper_mnist", 0.001),
        ("lr=0.5 experiment=paper_mnist", 0.5),
    ],
)
def test_later_wins(overrides, lr):
    assert config_of(overrides).lr == lr


def test_the_command_line_replaces_an_experiments_group():
    config = config_of("experiment=paper_mnist model=mlp method=dp_sgd")
    assert (config.dataset.name, config.model.name, config.optimizer.name) == (
        "mnist",
        "mlp",
        "adam",
    )


def test_noise_multiplier_stands_in_place_of_epsilon():
    assert config_of("noise_multiplier=2").epsilon is None


def test_data_root(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("DPKFC_DATA", raising=False)
    assert config_of().data_root == str(tmp_path / "dpkfc")
    monkeypatch.setenv("DPKFC_DATA", "/data")
    assert config_of().data_root == "/data"
    assert config_of("data_root=/other").data_root == "/other"


@pytest.mark.slow
@given(
    st.from_regex(r"[0-9a-zé_<&][0-9a-zé_ =<>&#%()\[\]+.-]{0,8}", fullmatch=True).filter(
        lambda text: text != "null"
    )
)
def test_a_name_stays_text(name):
    assert config_of([f"name={name}"]).name == name


def test_grids():
    composer = Composer()
    points = grid(composer, words("epsilon=range(0.1,0.35,0.1) seed=range(2)"))
    assert [(p["epsilon"], p["seed"]) for p in points] == [
        (e, s) for e in (0.1, 0.2, 0.3) for s in (0, 1)
    ]
    assert len(grid(composer, ["sweeps=paper_mnist"])) == 420
    narrowed = grid(composer, words("sweeps=paper_mnist seed=5 epsilon=1,8"))
    assert len(narrowed) == 12
    config = composer.config(narrowed[0])
    assert (config.name, config.seed, config.dataset.name) == ("paper_mnist", 5, "mnist")


@pytest.mark.slow
def test_every_sweep_file_composes():
    composer = Composer()
    for name in composer.files.options("sweeps"):
        assert {
            composer.config(point).name for point in grid(composer, [f"sweeps={name}", "seed=0"])
        } == {name}


@pytest.mark.parametrize(
    ("base", "change"),
    [
        ("epsilon=1", "epsilon=1.0"),
        (
            "",
            "device=cpu physical_batch_size=7 name=x output_root=y data_root=z launcher=slurm",
        ),
        (
            "",
            "rerun=true checkpoint_seconds=1 public=mnist lora_rank=2 optimizer.momentum=0.9",
        ),
        ("", "kfac.probe_loss=mean"),
        ("dataset=mnist", "split_seed=1"),
        ("method=adadps kfac.diagonal_damping=0.1", "kfac.damping=2"),
        ("method=dp_sgd", "kfac.damping=1"),
        ("method=dp_kfac_noise", "kfac.alpha=2"),
        ("method=adadps", "kfac.side=both"),
        ("method=nonprivate", "epsilon=7 clip=3 delta=1e-7 privacy.accountant=rdp"),
    ],
)
def test_keys_that_do_not_affect_the_result_stay_out_of_the_id(base, change):
    assert id_of(base) == id_of(base, change)


def test_keys_that_affect_the_result_change_the_id():
    changes = (
        "seed=1 epsilon=3.0000001 delta=1e-6 epochs=3 batch_size=9 lr=1 clip=1 release=true "
        "validation=0.1 kfac.rank=3 kfac.alpha=2 optimizer.momentum=0 model=mlp "
        "privacy.accountant=rdp precision=bfloat16 trainable=head clipping=automatic fast=true "
        "lr_schedule=constant"
    )
    ids = {id_of(change) for change in ["", *changes.split()]} | {
        run_id(config_of(), Fingerprints("other"))
    }
    assert len(ids) == len(changes.split()) + 2


def test_help_has_a_line_for_every_option(capsys):
    main(["--help-all", "-cd", str(PLUGINS)])
    lines = [line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines()]
    described = {line[0].partition("=")[0] for line in lines if len(line) == 2}
    composer = Composer([PLUGINS])
    assert described >= {name for group in GROUPS for name in composer.files.options(group)}
    assert described >= {key for key in keys_of(Config) if not key.endswith(".name")} - {
        "experiment"
    }
    assert described >= {"launcher.partition", "optimizer.momentum", "task.steps", "model.hidden"}


@pytest.mark.parametrize(
    "start",
    [
        "",
        "---\n# @package _global_\n",
        "# mine\n# @package _global_\n",
        "\ufeff# @package _global_\n",
    ],
)
def test_an_experiment_that_hydra_would_file_away_is_refused(tmp_path, start):
    (tmp_path / "experiment").mkdir()
    (path := tmp_path / "experiment" / "mine.yaml").write_text(f"{start}epsilon: 0.5\n", "utf-8")
    with pytest.raises(UsageError, match=r"mine\.yaml must begin with"):
        config_of("experiment=mine", folders=[tmp_path])
    path.write_bytes(b"\r\n# @package _global_ \r\nepsilon: 0.5\r\n")
    assert config_of("experiment=mine", folders=[tmp_path]).epsilon == 0.5


def test_a_file_that_a_built_in_one_would_hide_is_refused(tmp_path):
    (tmp_path / "sweeps").mkdir()
    (tmp_path / "sweeps" / "digits.yaml").touch()
    with pytest.raises(UsageError, match="would be hidden"):
        grid(Composer([tmp_path]), ["sweeps=digits"])


@pytest.mark.parametrize(
    ("typed", "budgets"),
    [("noise_multiplier=2", {(None, 2)}), ("noise_multiplier=null", {(1, None), (3, None)})],
)
def test_a_typed_budget_replaces_a_sweep_files(typed, budgets):
    composer = Composer()
    configs = map(composer.config, grid(composer, ["sweeps=digits", "seed=0", typed]))
    assert {(config.epsilon, config.noise_multiplier) for config in configs} == budgets


def test_the_help_fits_one_screen_and_leads_to_the_rest(capsys):
    main(["--help"])
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) <= 30
    assert max(map(len, lines)) <= 100
    assert lines[5].split()[0] == "epsilon=3.0"
    assert any("--help-all" in line for line in lines)


def test_a_fixed_rate_follows_the_optimizer_and_the_method():
    fixed = "model=wavelet_linear"
    others = ("", "optimizer=adam", "method=nonprivate", "method=nonprivate optimizer=adam")
    assert [config_of(fixed, x).lr for x in others] == [1.0, 0.01, 0.1, 0.003]
