"""The search behind the comparison of tuned methods."""

import math

import pytest

from sweeps import compare


def test_a_climb_ends_where_every_neighbour_was_tried_and_is_no_better():
    tried = []

    def score(point):
        tried.append(point)
        return -abs(math.log(point["lr_factor"] / 8)) - abs(math.log(point["kfac.damping"] / 0.003))

    keys = ["lr_factor", "kfac.damping"]
    best = compare.climb(score, {"lr_factor": 1, "kfac.damping": 0.3}, keys)
    assert best == {"lr_factor": 8, "kfac.damping": 0.003}
    assert all(point in tried for point in compare.neighbours(best, keys))


@pytest.mark.slow
def test_a_comparison_prints_a_line_for_each_method(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(compare.TASKS, "tiny", "model=logreg steps=2 privacy.accountant=rdp")
    monkeypatch.setitem(compare.LEFT_OUT, "tiny", [*compare.METHODS][2:])
    monkeypatch.setattr(compare, "STEPS", {"lr_factor": 1e3, "clip": 1e3})
    compare.compare("tiny", f"output_root={tmp_path} kfac.probes=8")
    baseline, default = (line.split(" | ") for line in capsys.readouterr().out.splitlines())
    assert (baseline[1], default[1]) == ("method=dp_sgd", "method=dp_kfac_pink")
    assert 10 < float(baseline[3].split(" ± ")[0]) <= 100
    assert default[3][0] in "+-"
