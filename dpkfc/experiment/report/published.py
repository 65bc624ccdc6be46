"""Test accuracy (%) as the DP-KFC paper gives it (arXiv 2605.13418)."""

from math import inf

from dpkfc.experiment.report.cells import Cell

# (experiment, dataset, model) -> each method's figures by epsilon.
_TABLES: dict[tuple[str, str, str], dict[str, dict[float, float]]] = {
    ("paper_mnist", "mnist", "cnn"): {
        "dp_sgd": {0.5: 90.8, 1: 91.7, 2: 92.5, 3: 92.9, 8: 93.7},
        "dp_kfac_pink": {0.5: 93.3, 1: 94.2, 2: 95.0, 3: 95.3, 8: 95.9},
        "dp_kfac_public": {0.5: 94.7, 1: 95.3, 2: 95.7, 3: 96.0, 8: 96.4},
        "adadps": {1: 91.3, 2: 93.2, 8: 93.3},
        "nonprivate": {inf: 98.8},
    },
    ("paper_cifar100", "cifar100", "crossvit"): {
        "dp_sgd": {0.5: 52.1, 1: 56.2, 2: 58.5, 3: 59.5, 8: 61.4},
        "dp_kfac_pink": {0.5: 53.6, 1: 57.6, 2: 59.8, 3: 60.9, 8: 62.7},
        "dp_kfac_public": {0.5: 53.1, 1: 57.3, 2: 59.6, 3: 60.6, 8: 62.4},
        "nonprivate": {inf: 68.3},
    },
    ("paper_stackoverflow", "stackoverflow", "bert"): {
        "dp_sgd": {0.5: 78.9, 1: 89.5, 2: 92.9, 3: 93.6, 8: 94.6},
        "dp_kfac_pink": {0.5: 81.3, 1: 91.8, 2: 95.4, 3: 95.9, 8: 96.5},
        "dp_kfac_public": {0.5: 89.8, 1: 96.1, 2: 97.5, 3: 97.9, 8: 98.2},
        "nonprivate": {inf: 99},
    },
    ("paper_imdb", "imdb", "logreg"): {
        "dp_sgd": {0.5: 82.1, 1: 82.9, 8: 83.2},
        "dp_kfac_pink": {0.5: 83.5, 1: 85.1, 8: 86.0},
        "dp_kfac_public": {0.5: 83.5, 1: 85.1, 8: 86.0},
        "nonprivate": {inf: 88},
    },
    # The paper labels these epsilon 1, and its script has 2.
    ("paper_transfer", "fashion_mnist", "cnn"): {
        "dp_sgd": {2: 83.5},
        "dp_kfac_public": {2: 87.6},
        "dp_kfac_pink": {2: 87.8},
        "dp_kfac_oracle": {2: 88.3},
    },
    ("paper_transfer", "pathmnist", "cnn"): {
        "dp_sgd": {2: 68.5},
        "dp_kfac_public": {2: 73.4},
        "dp_kfac_pink": {2: 78.2},
        "dp_kfac_oracle": {2: 78.4},
    },
}


def published(cell: Cell) -> float | None:
    """Look up the DP-KFC paper's figure for a cell, if it has one."""
    settings = cell.settings
    experiment, *others = {run.result.get("experiment") for run in cell.runs.values()}
    key = (str(experiment), settings["dataset"], settings["model"])
    if others or key not in _TABLES or settings.get("fast"):
        return None
    figures = _TABLES[key].get(settings["method"], {})
    epsilon = settings.get("epsilon", settings.get("noise_of_epsilon"))
    return figures.get(inf if settings["method"] == "nonprivate" else epsilon)
