"""Every task, on the CPU and on a GPU, with the same secret keys. The two must agree."""

import json
import random
import re
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats

from dpkfc import registry
from dpkfc.experiment.runs import scoring
from dpkfc.privacy import streams
from tests import standins
from tests.commands import PLUGINS, drop_receipts, folders, result_of, run, train, weights_of
from tests.data.test_flair_and_docvqa import documents, write_docvqa, write_t5
from tests.federated.test_sites import STUDY, Study
from tests.language.rows import chats
from tests.tables import ROLES, STAYS, VISIT_COLUMNS, patients, stays, visits, write_table

pytestmark = pytest.mark.gpu
SHORT = "kfac.probes=32 privacy.accountant=rdp wandb.mode=disabled steps=4"
# Only secure noise is the same on every device.
IMAGES = f"{SHORT} release=true batch_size=64 lr=0.5"
TABLE = f"{ROLES} {SHORT} dataset.classes=[no,yes] dataset.path=HOME/patients.csv"
USERS = f"{STAYS} {SHORT} dataset.path=HOME/stays.csv"
TEXTS = f"{IMAGES} batch_size=16 dataset=sst2 model=hf model.source=HOME/bert text.length=16"
SEEDED = f"{SHORT} model=logreg batch_size=64"
PLUGIN = f"-cd {PLUGINS}"

# What each run stores must be the CPU's, up to rounding.
EXACT = {
    "default": IMAGES,
    "auto": f"{IMAGES} lr=auto clip=auto model=mlp",
    "nonprivate": f"{SEEDED} method=nonprivate lr=0.05",
    "transformer": f"{IMAGES} model=tiny_vit kfac.side=both kfac.rank=4 kfac.repeat=true",
    "private factor": f"{IMAGES} method=dp_kfac_private",
    "fitted probes and bands": f"{IMAGES} method=dp_kfac_fitted kfac.rank=4 privacy=banded "
    "privacy.bands=2 calibrate=true",
    "masks": f"{IMAGES} dataset=npz dataset.path=HOME/masks.npz dataset.objective=segmentation "
    "model.levels=2",
    "adadps": f"{IMAGES} method=adadps_pink model=logreg optimizer=adambc lr=0.001",
    "opacus": f"{IMAGES} engine=opacus model=mlp optimizer=disk",
    "public phase": f"{IMAGES} model=logreg public_share=0.2 public_phase.steps=2 public_mix=0.1",
    "own method": f"{PLUGIN} {IMAGES} model=logreg method=gentle",
    "own noise": f"{PLUGIN} {IMAGES} model=logreg privacy=own",
    **{x: f"{IMAGES} model=logreg privacy={x}" for x in ("plrv", "tree", "bisr", "shuffle")},
    "individual": f"{IMAGES} model=logreg privacy=individual batch_size=1454",
    "discovery": f"dataset=csv dataset.label=ill {SHORT} dataset.path=HOME/visits.csv",
    "curves": f"dataset=csv dataset.label=ill {SHORT} dataset.path=HOME/visits.csv model=additive",
    "users": USERS,
    "sampled rows of users": f"{USERS} dataset.rows_per_user=2 privacy.sampling=examples",
    "local steps": f"{USERS} method=dp_fedavg_kfac model=mlp",
    "simulated sites": f"{STUDY} dataset.path=HOME/stays.csv sites.count=2",
    "frozen backbone": TEXTS,
    "glm": f"{TABLE.replace('steps=4', '')} task=posterior",
    "posterior": f"{TABLE} task=posterior model=posterior steps=30",
    "marginals": f"{TABLE.replace('steps=4', '')} task=synthesize",
    "synthesize": f"{TABLE} task=synthesize model=mixture steps=30",
    "curve": "task=curve dataset=csv dataset.path=HOME/patients.csv dataset.label=dose "
    "dataset.ranges.age=[0,100] dataset.ranges.dose=[0,1] model.steps=10 wandb.mode=disabled",
    "select": f"{TABLE} task=select",
    "select with users": f"{USERS} task=select",
}
# Dropout, seeded noise and bfloat16 differ by device, so only the guarantee is the CPU's.
ALIKE = {
    "seeded": SEEDED,
    "bfloat16": f"{IMAGES} model=mlp precision=bfloat16",
    "augmented": f"{IMAGES} augment.shift=1 augment.views=2",
    "whole encoder": f"{TEXTS} trainable=all",
    "generation": f"{IMAGES} batch_size=8 dataset=e2e model=gpt2 model.source=HOME/gpt2 "
    "text.length=40 text.beams=1",
    "tune": f"{SEEDED} task=tune task.trials=2",
    "aim": f"{TABLE.replace('steps=4', '')} task=synthesize model=aim model.rounds=1 model.bins=2 "
    "model.pool=100",
}
AUDITS = {
    "mechanism": f"{SEEDED} audit.steps=8",
    "one_run": f"{SEEDED} audit.canaries=20",
    "clipbkd": f"{SEEDED} audit.models=5",
    "membership": f"{SEEDED} audit.models=4",
    "file": f"{TABLE} release=false audit.models=5",
}
ANALYSES = {
    **dict.fromkeys(("spectrum", "tracking", "snr"), ""),
    **dict.fromkeys(("curvature", "variance"), "public_share=0.2"),
    "individual": "privacy=individual batch_size=1454",
}
PROMISED = (
    *("status", "unit", "adjacency", "epsilon", "delta", "accountant", "epsilon_total"),
    *("noise_multiplier", "sampling_rate", "steps", "secure_noise", "subject"),
)


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("files")
    write_table(home / "patients.csv", patients())
    write_table(home / "stays.csv", stays())
    write_table(home / "visits.csv", visits(), VISIT_COLUMNS)
    pixels = np.random.default_rng(0).normal(size=(200, 8, 8)).astype("float32")
    np.savez(home / "masks.npz", x=pixels, masks=pixels > 0.5)
    standins.write_sst2(home / "sst2")
    standins.write_e2e(home / "e2e")
    standins.write_bert(home / "bert")
    standins.write_gpt2(home / "gpt2")
    return home


@pytest.fixture
def on_both(gpu_name, home, tmp_path, monkeypatch, capsys):
    """Runs a command on each device, and returns the two output folders."""

    def run_both(command, *more):
        for name in ("cpu", gpu_name):
            keys = SimpleNamespace(token_bytes=random.Random(0).randbytes)
            monkeypatch.setattr(streams, "secrets", keys)
            monkeypatch.setenv("DPKFC_LEDGERS", str(tmp_path / f"ledgers-{name}"))
            drop_receipts(home)
            places = f"data_root={home} cache_root={tmp_path / f'cache-{name}'} device={name}"
            words = command.replace("HOME", str(home)).replace("OUT", str(tmp_path / name))
            run(tmp_path / name, places, words, *more)
        return tmp_path / "cpu", tmp_path / gpu_name

    return run_both


@pytest.fixture(autouse=True)
def _two_trials(monkeypatch):
    monkeypatch.setattr(stats.poisson, "ppf", lambda share, mean: 2)


def results_of(root):
    return [path.parent for path in sorted(root.rglob("result.json"))]


def assert_same_guarantee(here, there):
    assert {x: result_of(there).get(x) for x in PROMISED} == {
        x: result_of(here).get(x) for x in PROMISED
    }
    texts = [(x / "privacy.md").read_text() for x in (here, there)]
    assert re.sub(r"\w{64}", "", texts[1]) == re.sub(r"\w{64}", "", texts[0])  # the weights' hash
    is_glm = "-glm-" in there.name  # which is fitted on the CPU, whatever the device
    assert ("steps on cpu" in (there / "run.log").read_text()) == is_glm


def test_a_language_model_learns_from_chats_and_answers_as_on_the_cpu(on_both, home):
    standins.write_llama(home / "llama")
    (home / "chats.jsonl").write_text("\n".join(map(json.dumps, chats(100))))
    files = "dataset=text dataset.path=HOME/chats.jsonl model.source=HOME/llama text.length=80"
    (here,), (there,) = map(results_of, on_both(f"{SHORT} {files} optimizer=sgd"))
    torch.testing.assert_close(weights_of(there), weights_of(here), rtol=1e-2, atol=2e-3)
    asking = "task.input=HOME/chats.jsonl task.output=OUT/answers.jsonl task.tokens=3"
    roots = on_both(f"task=generate task.model={here} {asking}")
    assert len({(folder / "answers.jsonl").read_text() for folder in roots}) == 1


def test_no_task_is_left_out():
    here = "train posterior synthesize curve select tune audit analyze benchmark twins"
    here += " export predict evaluate sample generate site coordinate"
    without_a_device = "budget combine dashboard ledger report status"
    assert {*registry.tasks.names()} == {*here.split(), *without_a_device.split()}


@pytest.mark.parametrize("case", EXACT)
def test_a_run_has_the_guarantee_and_the_weights_of_the_cpus(on_both, case):
    (here,), (there,) = map(results_of, on_both(EXACT[case]))
    assert_same_guarantee(here, there)
    torch.testing.assert_close(weights_of(there), weights_of(here), rtol=1e-2, atol=2e-3)
    for score in {"test_loss", "validation_noisy_score"} & result_of(here).keys():
        if result_of(here)[score] is not None:
            assert result_of(there)[score] == pytest.approx(result_of(here)[score], rel=0.02)


@pytest.mark.filterwarnings("ignore:this CPU has no bfloat16")
@pytest.mark.parametrize("case", ALIKE)
def test_a_run_with_other_random_numbers_has_the_cpus_guarantee(on_both, case):
    if case == "aim":
        pytest.importorskip("mbi")
    runs = [*zip(*map(results_of, on_both(ALIKE[case])), strict=True)]
    assert runs
    for here, there in runs:
        assert_same_guarantee(here, there)
        assert all(x.isfinite().all() for x in weights_of(there).values())


def test_a_selection_scores_one_row_of_each_user(on_both, monkeypatch):
    counts, merits = [], scoring._merits

    def counted(objective, metric, outputs, targets):
        counts.append(len(targets))
        return merits(objective, metric, outputs, targets)

    monkeypatch.setattr(scoring, "_merits", counted)
    on_both(EXACT["select with users"])
    assert len(counts) == 4
    assert len({*counts}) == 1


def test_documents_are_answered(on_both, home):
    pytest.importorskip("rapidfuzz")
    write_docvqa(home / "docvqa")
    write_t5(home / "t5")
    command = "experiment=docvqa_track2 fast=true"
    (here,), (there,) = map(results_of, on_both(command, *documents(home)))
    assert_same_guarantee(here, there)


@pytest.mark.parametrize("audit", AUDITS)
def test_an_audit_has_the_cpus_verdict(on_both, audit):
    here, there = (
        json.loads(next(root.rglob("audit.json")).read_text())
        for root in on_both(f"task=audit audit={audit} {AUDITS[audit]}")
    )
    assert there["epsilon_claimed"] == here["epsilon_claimed"]
    assert there["epsilon_lower_bound"] == pytest.approx(here["epsilon_lower_bound"], abs=0.3)
    assert not there["refuted"]


@pytest.mark.parametrize("kind", ANALYSES)
def test_an_analysis_has_the_cpus_tables(on_both, kind):
    options = f"task=analyze task.kind={kind} task.rows=32 task.lanczos_steps=3 {ANALYSES[kind]}"
    roots = on_both(f"{SEEDED} lr=1e-9 {options}")  # so that the seeded noise moves nothing
    paths = [sorted(root.rglob("*.csv")) for root in roots]
    assert paths[0]
    for here, there in zip(*paths, strict=True):
        pd.testing.assert_frame_equal(pd.read_csv(there), pd.read_csv(here), rtol=0.02, atol=1e-3)


@pytest.mark.parametrize(
    "options", ["model=mlp", f"{USERS} task.contenders=[dp_sgd,dp_kfac_pink_release]"]
)
def test_the_benchmark_times_every_contender(on_both, options):
    here, there = (
        json.loads(next(root.rglob("benchmark-*.json")).read_text())
        for root in on_both(f"task=benchmark fast=true batch_size=16 kfac.probes=32 {options}")
    )
    assert "cpu" not in there["hardware"]
    assert [x["name"] for x in there["results"]] == [x["name"] for x in here["results"]]
    assert all(x["seconds"] > 0 and x["error"] is None for x in there["results"])


def test_an_export_predicts_and_scores_as_on_the_cpu(on_both, home, tmp_path):
    _, root = on_both(TABLE)
    run(tmp_path, f"task=export task.model={folders(root)[0]} task.output={tmp_path / 'shipped'}")
    reading = f"task.model={tmp_path / 'shipped'} task.input=HOME/patients.csv"
    roots = on_both(f"task=predict {reading} task.output=OUT/scores.csv")
    here, there = (pd.read_csv(root / "scores.csv").probability_yes for root in roots)
    np.testing.assert_allclose(there, here, atol=1e-4)
    roots = on_both(f"task=evaluate {reading} task.output=OUT/scores.json")
    here, there = (json.loads((root / "scores.json").read_text()) for root in roots)
    assert there == pytest.approx(here, abs=1e-3)


def test_a_generator_from_a_gpu_writes_sets_anywhere(on_both):
    _, root = on_both(EXACT["synthesize"])
    roots = on_both(f"task=sample task.model={folders(root)[0]} task.output=OUT/more")
    here, there = ((root / "more" / "set1.csv").read_text() for root in roots)
    assert there == here


def test_twins_are_compared(on_both):
    options = "task=twins task.sets=2 dataset.site=ward release=false steps=10 epsilon=8"
    roles = TABLE.replace("dataset.categories.ward=[east,west]", "dataset.formats.age=0")
    here, there = (
        pd.read_csv(next(root.rglob("twins-*.csv")))
        for root in on_both(f"{roles} dataset.formats.dose='0.00' {options}")
    )
    pd.testing.assert_frame_equal(there[["local", "pooled"]], here[["local", "pooled"]])
    assert np.isfinite(there.twins).all()


@pytest.mark.parametrize("role", ["north", "coordinator"])
def test_a_site_or_its_coordinator_on_a_gpu_ends_with_the_simulations_weights(
    gpu_name, tmp_path, role
):
    pytest.importorskip("flwr")
    study, options = Study(tmp_path, names=["north"]), "epsilon=inf release=false"
    other = study.start("north" if role == "coordinator" else "coordinator", options, "device=cpu")
    try:
        done = train(tmp_path / role, *study.command(role), options, f"device={gpu_name}")
        other.join(100)
    finally:
        other.kill()
    assert other.exitcode == 0
    table = f"dataset.path={tmp_path / 'north.csv'} sites.count=1 device=cpu"
    expected = weights_of(train(tmp_path / "simulated", STUDY, options, table))
    torch.testing.assert_close(weights_of(done), expected, rtol=1e-3, atol=1e-4)
