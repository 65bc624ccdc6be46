import json

import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dpkfc
from dpkfc.experiment.analysis.factors import Factors, agreement, eigenvalues, measure_factors
from dpkfc.experiment.analysis.hessian import Hessian, lanczos_quadrature
from dpkfc.experiment.analysis.studies import Subject, signal_to_noise
from dpkfc.privacy.streams import Streams
from tests.commands import QUICK, run
from tests.oracle import cross_entropy, loop


def random_factors(seed, inputs, outputs):
    generator = torch.Generator().manual_seed(seed)
    roots = (torch.randn(n, n, generator=generator).double() for n in (inputs, outputs))
    return Factors(*(root @ root.T for root in roots))


@given(st.integers(0, 99), st.integers(1, 5), st.integers(1, 5))
def test_the_product_is_the_dense_kronecker_products(seed, inputs, outputs):
    ours, theirs = (random_factors(n, inputs, outputs) for n in (seed, seed + 1))
    dense, reference = torch.kron(*ours), torch.kron(*theirs)
    spectrum = torch.linalg.eigvalsh(dense).flip(0)
    torch.testing.assert_close(dict(eigenvalues(ours))["product"], spectrum)
    cosine = float(torch.cosine_similarity(dense.flatten(), reference.flatten(), 0, eps=0))
    error = float((dense - reference).norm() / reference.norm())
    assert list(agreement(ours, theirs))[2][1:] == pytest.approx((cosine, error))


def test_factors_of_a_linear_layer():
    model, x, y = nn.Linear(4, 3).double(), torch.randn(20, 4).double(), torch.randint(3, (20,))
    options = {"probes": 20, "seed": 0, "batch_limit": 7, "widest": 9}
    found = measure_factors(model, cross_entropy, dpkfc.PublicData(x, y), **options)["linear"]
    a = nn.functional.pad(x, (0, 1), value=1)
    d = model(x).softmax(1).detach() - nn.functional.one_hot(y, 3)
    torch.testing.assert_close(tuple(found), (a.T @ a / 20, d.T @ d / 20))


def test_lanczos_finds_the_dense_hessians_moments():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    x, y = torch.randn(10, 3).double(), torch.randint(2, (10,))
    parameters = dict(model.named_parameters())

    def loss(flat):
        parts = flat.split([p.numel() for p in parameters.values()])
        values = {n: v.view_as(p) for (n, p), v in zip(parameters.items(), parts, strict=True)}
        return cross_entropy(torch.func.functional_call(model, values, x), y).mean()

    dense = torch.autograd.functional.hessian(
        loss, nn.utils.parameters_to_vector(model.parameters())
    )
    hessian = Hessian(model, cross_entropy, [(x[:3], y[:3]), (x[3:], y[3:])])
    start = hessian.random_signs(torch.Generator())
    torch.testing.assert_close(hessian.times(start), dense @ start)
    nodes, weights = lanczos_quadrature(hessian.times, start, 4)
    for power in range(8):  # four nodes are exact up to degree seven
        expected = start @ dense.matrix_power(power) @ start / len(start)
        torch.testing.assert_close(weights @ nodes**power, expected)
    nodes, _ = lanczos_quadrature(hessian.times, start, 99)
    torch.testing.assert_close(nodes[[0, -1]], torch.linalg.eigvalsh(dense)[[0, -1]])


def test_signal_to_noise_by_hand():
    model, x, y = nn.Linear(4, 3), torch.randn(8, 4), torch.randint(3, (8,))
    optimizer = torch.optim.SGD(model.parameters())
    plan = {"dataset_size": 8, "batch_size": 8, "epochs": 1, "noise_multiplier": 2, "clip": 0.5}
    training = dpkfc.make_private(model, optimizer, cross_entropy, **plan)

    def fit(training, fetch, before_step, after_step):
        after_step()  # and no step

    subject = Subject(training, lambda i: (x[i], y[i]), cross_entropy, fit, Streams.create(0), 1)
    sums, _, _ = loop(model, cross_entropy, x, y, clip=0.5)
    signal = float(torch.cat([total.flatten() for total in sums.values()]).norm())
    assert signal_to_noise(subject, "m")[0]["snr"] == pytest.approx(signal / 15**0.5, rel=1e-5)


@pytest.mark.parametrize(
    ("kind", "table", "column", "values"),
    [
        ("spectrum", "factors", "source", {"private", "public (photo_patches)", "pink", "white"}),
        ("tracking", "tracking", "source", {"public (photo_patches)", "pink", "white"}),
        ("snr", "snr", "method", {"dp_sgd", "dp_kfac_pink", "dp_kfac_public"}),
    ],
)
def test_an_analysis_writes_data_and_a_figure_and_says_what_it_read(
    tmp_path, capsys, kind, table, column, values
):
    run(tmp_path, QUICK, f"task=analyze task.kind={kind} task.rows=64 task.lanczos_steps=3")
    (folder,) = tmp_path.glob("default/nonprivate/*")
    assert set(pd.read_csv(folder / f"{table}.csv")[column]) == values
    assert (folder / "figure.png").read_bytes().startswith(b"\x89PNG")
    assert json.loads((folder / "analysis.json").read_text())["reads_private_data"]
    assert "no privacy guarantee" in capsys.readouterr().out


def test_a_release_run_cannot_be_analysed(tmp_path, capsys):
    with pytest.raises(SystemExit):
        run(tmp_path, QUICK, "task=analyze release=true")
    assert "release=true forbids" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())
