"""Sites in one process, and real ones over Flower on loopback."""

import datetime
import ipaddress
import json
import socket
from collections import Counter
from contextlib import nullcontext, redirect_stderr, redirect_stdout
from types import SimpleNamespace

import pytest
import torch
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from hypothesis import given
from hypothesis import strategies as st

import dpkfc
from dpkfc.experiment.assembly.assemble import assemble
from dpkfc.experiment.assembly.reading import read
from dpkfc.experiment.assembly.sites import hash_of, terms_of
from dpkfc.experiment.runs.folder import RunFolder
from dpkfc.releases.federated.site import Site
from dpkfc.releases.federated.wire import Letter, packed, unpacked
from dpkfc.tasks.coordinate import _Remote
from dpkfc.training.recalibration import ROUNDS, Question
from tests.commands import (
    config_of,
    data_of,
    folders,
    result_of,
    run,
    train,
    wait_until,
    weights_of,
)
from tests.processes import spawn
from tests.tables import HEADER, STAYS, stays, write_table

STUDY = f"{STAYS} privacy.accountant=rdp kfac.probes=64 sites.rounds=6 sites.rate=0.5"
NAMES = ("north", "south", "west")


@given(st.lists(st.integers(1, 90), min_size=1, max_size=3), st.sampled_from([4, 8, 16, 32]))
def test_numbers_come_back_within_half_a_level(widths, bits):
    tensors = [torch.randn(width, 2) for width in widths]
    content, top = packed(tensors, bits), max(float(x.abs().max()) for x in tensors)
    error = 0 if bits == 32 else 0.501 * top / (2 ** (bits - 1) - 1) + 1e-6
    torch.testing.assert_close(unpacked(content, tensors, bits), tensors, rtol=0, atol=error)
    assert len(content) <= (2 * sum(widths) + 63) * (bits + 0.5) / 8
    assert unpacked(content[:-1], tensors, bits) is None


@given(st.binary(max_size=40) | st.sampled_from([b"[2, 1, {}]\n", b'[1, "round", []]', b"null"]))
def test_anything_else_is_unreadable(content):
    assert Letter.decoded(content).kind == "unreadable"


def test_a_site_answers_each_round_once_and_never_past_its_budget(tmp_path):
    config = config_of(STUDY, write_table(tmp_path / "a.csv", stays()), "task=site task.key=k")
    assembly, data = assemble(config, read(config), torch.device("cpu")), data_of(config)
    site, fetch = Site(assembly.training, 32, "ours"), data.fetcher(data.train, torch.device("cpu"))

    def ask(number, weight=0.0, terms="ours"):
        numbers = packed([torch.full_like(p, weight) for p in assembly.model.parameters()], 32)
        return site.answer(
            Letter("round", {"round": number, "terms": terms}, numbers).encoded(), fetch
        )

    def reason(*request):
        return Letter.decoded(ask(*request)).values.get("reason")

    assert ask(0) == ask(0)
    assert site.training.steps_taken == 1
    assert reason(0, 1.0) == reason(-1) == "spent"
    assert reason(1, 0.0, "theirs") == "terms"
    assert reason(1, float("nan")) == "weights"
    assert reason(6) == reason("1") == "budget"
    assert (reason(4), reason(3), reason(5)) == (None, "spent", None)
    assert site.training.epsilon() == pytest.approx(3, abs=1e-3)


def test_a_site_answers_each_sum_of_a_calibration_once_and_then_no_round(tmp_path):
    options = "task=site task.key=k calibrate=true"
    config = config_of(STUDY, write_table(tmp_path / "a.csv", stays()), options)
    assembly, data = assemble(config, read(config), torch.device("cpu")), data_of(config)
    site, later, unplanned = (
        Site(assembly.training, 32, "", x) for x in [assembly.form] * 2 + [None]
    )
    fetch, weights = data.fetcher(data.train, torch.device("cpu")), [*assembly.model.parameters()]

    def reason(site, number, shift=0.0):
        _, *numbers = Question.first(1, 2)
        content = packed([*weights, *(x + shift for x in numbers)], 32)
        request = Letter("calibrate", {"sum": number, "terms": ""}, content).encoded()
        return Letter.decoded(site.answer(request, fetch)).values.get("reason")

    assert reason(unplanned, 0) == reason(site, ROUNDS) == "budget"
    assert reason(site, 0, float("nan")) == "weights"
    assert (reason(site, 0), reason(site, 0), reason(site, 0, 1.0)) == (None, None, "spent")
    assert site.training.epsilon() == pytest.approx(3, abs=1e-3)
    assert reason(site, 5, 1e30) is None
    later.load_state_dict(site.state_dict())
    assert (reason(later, 4), reason(later, 6)) == ("spent", None)
    request = Letter("round", {"round": 5, "terms": ""}, packed(weights, 32)).encoded()
    assert Letter.decoded(site.answer(request, fetch)).values["reason"] == "spent"


def test_each_simulated_site_adds_the_whole_noise(tmp_path):
    options = (
        "release=false model=mlp model.hidden=[3000] lr=1 clip=1 noise_multiplier=1000 "
        "sites.count=4"
    )
    config = config_of(STUDY, write_table(tmp_path / "a.csv", stays(400)), options)
    training, data = assemble(config, read(config), torch.device("cpu")).training, data_of(config)
    next(training.batches())
    training.backward_with(data.fetcher(data.train, torch.device("cpu")))
    spread = float(torch.cat([p.grad.flatten() for p in training.model.parameters()]).std())
    assert spread == pytest.approx(1000 * 4**0.5 / (data.train.units / 2), rel=0.02)
    assert spread**2 == pytest.approx(training.gradient.variance, rel=0.04)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("sites.count=2 epochs=3", "Set sites.rounds"),
        ("", "needs sites"),
        ("sites.count=2 method=dp_kfac_private", "does not work across sites"),
        ("sites.count=2 method=dp_kfac_fitted", "images, signals and volumes"),
        ("sites.count=2 sites.per_round=3", "more than the 2 sites"),
        ("dataset.site=place", "at several sites"),
        ("sites.count=2 ~dataset.ranges.age", "needs a role"),
        ("task=site task.key=none", "ssh-keygen"),
        ("task=site task.key=none task.address=203.0.113.1:1", "needs TLS"),
        ("task=site task.key=none dataset.classes=null", "one stated schema"),
        ("task=coordinate task.public_keys=none", "no NAME.pub"),
    ],
)
def test_bad_input(tmp_path, capsys, options, message):
    rows = [f"{row},{number % 2}" for number, row in enumerate(stays())]
    table = write_table(tmp_path / "a.csv", rows, f"{HEADER},place")
    reading = STUDY.replace("dataset.ranges.age=[0,100]", "") if "~" in options else STUDY
    with pytest.raises(SystemExit):
        run(tmp_path, reading, table, "dataset.ignore=[place]", options.partition("~")[0])
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["away", "terms", "spent"])
def test_a_round_without_a_gradient_is_never_silent(tmp_path, fault):
    options = "release=false sites.count=3 sites.per_round=1"
    config = config_of(STUDY, write_table(tmp_path / "a.csv", stays(200)), options)
    training, data = assemble(config, read(config), torch.device("cpu")).training, data_of(config)
    federation, fetch = training.gradient.federation, data.fetcher(data.train, torch.device("cpu"))
    exchange, refusal = federation.exchange, Letter("refusal", {"reason": fault}).encoded()

    def faulty(request, names, fetch):
        if len(names) > 1:
            return exchange(request, names, fetch)
        return {} if fault == "away" else {names[0]: refusal}

    federation.exchange = faulty
    next(training.batches())
    stopping = pytest.raises(dpkfc.UsageError) if fault == "terms" else nullcontext()
    with pytest.warns(UserWarning, match="without site"), stopping:
        training.backward_with(fetch)
    notes = training.gradient.notes()
    expected = {"away": (2, 0), "terms": (None, None), "spent": (0, 1)}[fault]
    assert (notes.get("sites"), notes.get("total_empty_rounds")) == expected


def test_a_coordinator_cannot_claim_users_for_sites_that_protect_rows(tmp_path):
    table = write_table(tmp_path / "a.csv", stays())
    ours = config_of(STUDY, table, "sites.count=1")
    terms = terms_of(ours) | {"unit": "example", "schema": {}}
    hello = Letter("hello", {"terms": terms}).encoded()
    link = SimpleNamespace(exchange=lambda *_, **__: {"north": hello})
    with pytest.raises(dpkfc.UsageError, match="protect only rows"):
        _Remote(ours, link, RunFolder(tmp_path / "run"), ["north"])


def test_a_stopped_study_goes_on_once_all_have_upgraded(tmp_path):
    config = config_of(STUDY, write_table(tmp_path / "a.csv", stays()), "sites.count=1")
    terms = terms_of(config, data_of(config))
    stored = {"terms": terms | {"the version of dpkfc": "0.1.0"}, "units": {"north": 9}}
    (tmp_path / "sites.json").write_text(json.dumps({"format_version": 1} | stored))
    asked = _Remote(config, None, RunFolder(tmp_path), ["north"]).terms
    assert asked == hash_of(terms) != hash_of(stored["terms"])


def test_deleting_a_row_moves_none_at_another_site(tmp_path):
    def kept(rows):
        table = write_table(tmp_path / "a.csv", rows, "ward,ill,place")
        roles = "dataset.label=ill dataset.classes=[no,yes] dataset.categories.ward=[east,west]"
        sites = data_of(config_of("dataset=csv dataset.site=place", roles, table)).train.sites
        return Counter(sites.tolist())

    rows = [f"east,{['no', 'yes'][n % 2]},{NAMES[n % 3]}" for n in range(900)]
    before, after = kept(rows), kept(rows[1:])
    assert ((before - after).total() <= 1, after - before) == (True, Counter())


class Study:
    """Three sites with their files and keys, and a coordinator with a certificate."""

    def __init__(self, home, names=NAMES):
        self.home, self.processes = home, []
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.address = f"task.address=127.0.0.1:{free.getsockname()[1]}"
        pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
        for seed, name in enumerate(names):
            write_table(home / f"{name}.csv", stays(150 + 50 * seed, seed))
            key = ec.generate_private_key(ec.SECP384R1())
            (home / f"{name}.key").write_bytes(
                key.private_bytes(pem, serialization.PrivateFormat.OpenSSH, plain)
            )
            public = key.public_key().public_bytes(
                serialization.Encoding.OpenSSH, serialization.PublicFormat.OpenSSH
            )
            (home / f"{name}.pub").write_bytes(public)
        key, now = ec.generate_private_key(ec.SECP256R1()), datetime.datetime.now(datetime.UTC)
        subject, day = x509.Name.from_rfc4514_string("CN=test"), datetime.timedelta(1)
        builder = x509.CertificateBuilder(
            subject, subject, key.public_key(), 1, now - day, now + day
        )
        local = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))])
        (home / "tls.crt").write_bytes(
            builder.add_extension(local, False).sign(key, hashes.SHA256()).public_bytes(pem)
        )
        (home / "tls.key").write_bytes(
            key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain)
        )

    def command(self, name):
        home = self.home
        own = (
            f"task=site dataset.path={home / name}.csv task.key={home / name}.key "
            f"task.authority={home}/tls.crt"
        )
        if name == "coordinator":
            own = (
                f"task=coordinate task.public_keys={home} task.certificate={home}/tls.crt "
                f"task.key={home}/tls.key"
            )
        return STUDY, own, self.address

    def start(self, name, *options):
        home = self.home / name
        ledgers = str(home / "ledgers")
        process = spawn(logged, home, *self.command(name), *options, DPKFC_LEDGERS=ledgers)
        self.processes.append(process)
        return process

    def rounds(self):
        files = (self.home / "coordinator").glob("*/*/rounds.jsonl")
        return [json.loads(line) for path in files for line in path.read_text().splitlines()]

    def said(self, name):
        return (self.home / f"{name}.log").read_text()

    def finish(self, *processes):
        for process in processes:
            process.join(100)
        logs = [path.read_text() for path in self.home.glob("*.log")]
        assert [process.exitcode for process in processes] == [0] * len(processes), "\n".join(logs)
        return {name: folders(self.home / name)[0] for name in (*NAMES, "coordinator")}


def logged(home, *parts):
    with (
        home.with_suffix(".log").open("a", buffering=1) as log,
        redirect_stdout(log),
        redirect_stderr(log),
    ):
        run(home, *parts)


@pytest.fixture
def study(tmp_path):
    yield (made := Study(tmp_path))
    for process in made.processes:
        process.kill()


@pytest.mark.slow
def test_three_real_sites_match_the_simulation_once_they_agree(study, tmp_path):
    options = (
        "method=dp_fedavg_kfac epsilon=inf release=false fedavg.batch_size=2 model=mlp "
        "model.hidden=[8]"
    )
    odd, others = (
        study.start("west", options, "dataset.ranges.age=[0,90]"),
        [study.start(x, options) for x in NAMES[:2]],
    )
    (refusing := study.start("coordinator", options)).join(200)
    assert refusing.exitcode
    assert "site west differs from site north in schema.encoder.columns.age.high" in study.said(
        "coordinator"
    )
    odd.terminate()
    odd.join()
    done = study.finish(*others, study.start("west", options), study.start("coordinator", options))
    rows = [
        f"{row},{name}"
        for name in NAMES
        for row in (tmp_path / f"{name}.csv").read_text().splitlines()[1:]
    ]
    table = write_table(tmp_path / "all.csv", rows, f"{HEADER},place")
    simulated = train(tmp_path / "simulated", STUDY, table, options, "dataset.site=place")
    for folder in done.values():
        torch.testing.assert_close(weights_of(folder), weights_of(simulated), rtol=0, atol=1e-6)
    numbers = 4 * sum(x.numel() for x in weights_of(simulated).values())
    head = len(Letter("gradient", {"round": 0}).encoded())
    assert [row["bytes_up"] for row in study.rounds()] == [3 * (numbers + head)] * 6


def ask_once(home, address):
    from dpkfc.releases.federated import flower

    link = flower.Link({"west": home / "west.pub"}, timeout=60)
    with link.serving(address, None, None):
        link.exchange(b"finish", ["west"], patient=True)


def answer_too_late(home, address):
    from dpkfc.releases.federated import flower

    def answer(request):
        (home / "asked").touch()
        wait_until((home / "gone").exists)
        return b"finished", True

    flower.serve(address, home / "west.key", None, answer)


@pytest.mark.slow
def test_a_finished_site_leaves_even_if_its_last_answer_finds_no_coordinator(study, tmp_path):
    address = study.address.removeprefix("task.address=")
    study.processes += [spawn(side, tmp_path, address) for side in (ask_once, answer_too_late)]
    coordinator, site = study.processes
    wait_until((tmp_path / "asked").exists)
    coordinator.kill()
    coordinator.join()
    (tmp_path / "gone").touch()
    site.join(40)
    assert site.exitcode == 0


@pytest.mark.slow
def test_training_outlasts_a_killed_site_and_a_killed_coordinator(study, tmp_path):
    options = ["sites.rounds=30 calibrate=true", "dataset.budget=3", "task.timeout=120"]
    sites = {name: study.start(name, *options[:2]) for name in NAMES}
    coordinator = study.start("coordinator", *options)
    wait_until(lambda: len(study.rounds()) >= 3 or coordinator.exitcode)
    sites["south"].kill()
    sites["south"].join()
    sites["south"] = study.start("south", *options[:2])
    wait_until(lambda: len(study.rounds()) >= 12 or coordinator.exitcode)
    coordinator.kill()
    coordinator.join()
    done = study.finish(*sites.values(), study.start("coordinator", *options))
    rounds = {row["step"]: row["sites"] for row in study.rounds()}
    assert sorted(rounds) == [*range(1, 31)]
    assert sum(rounds.values()) >= 3 * 30 - 1  # the site may have died with a round begun
    for name in NAMES:
        result = result_of(done[name])
        assert 2.99 < result["epsilon"] == result["epsilon_total"] <= 3
        assert (result["ledger"]["runs"], result["secure_noise"]) == (1, True)
    assert sum(result_of(done[name])["test_auc"] for name in NAMES) > 3 * 0.85
    run(
        tmp_path,
        "task=export",
        [f"task.model={done['coordinator']}", f"task.output={tmp_path / 'out'}"],
    )
    model = dpkfc.load(tmp_path / "out")
    assert [*model.predict({"age": [5, 95], "dose": [0.5] * 2, "ward": ["east"] * 2})] == [
        "no",
        "yes",
    ]
    assert "against the coordinator" in model.statement
    assert "calibrate its probabilities" in model.statement
    assert "the calibration goes on without" not in study.said("coordinator")


@pytest.mark.slow
def test_a_site_that_stays_away_is_left_out_and_a_stranger_is_not_let_in(study, tmp_path):
    (tmp_path / "west.pub").unlink()
    options = "sites.rounds=20 calibrate=true"
    stranger, south, north = (study.start(name, options) for name in NAMES[::-1])
    coordinator = study.start("coordinator", options, "task.timeout=3")
    wait_until(lambda: study.rounds() or coordinator.exitcode)
    south.terminate()
    for process in (coordinator, north):
        process.join(200)
        assert process.exitcode == 0
    assert [row["sites"] for row in study.rounds()][::19] == [2, 1]
    assert "without site south: it has not answered" in study.said("coordinator")
    assert "the calibration goes on without site south" in study.said("coordinator")
    assert "admit this key" in study.said("west")
    assert stranger.exitcode != 0
    assert not folders(tmp_path / "west")
