"""Test accuracy (%) as the DP-KFC paper gives it (arXiv 2605.13418)."""

from dpkfc.experiment.report.cells import Cell

_USUAL = (0.5, 1, 2, 3, 8)
# (experiment, dataset, model) -> its epsilons, and each method's figures at them.
_TABLES: dict[tuple[str, str, str], tuple[tuple[float, ...], dict[str, list[float | None]]]] = {
    ("paper_mnist", "mnist", "cnn"): (
        _USUAL,
        {
            "dp_sgd": [90.8, 91.7, 92.5, 92.9, 93.7],
            "dp_kfac_pink": [93.3, 94.2, 95.0, 95.3, 95.9],
            "dp_kfac_public": [94.7, 95.3, 95.7, 96.0, 96.4],
            "adadps": [None, 91.3, 93.2, None, 93.3],
            "nonprivate": [98.8],
        },
    ),
    ("paper_cifar100", "cifar100", "crossvit"): (
        _USUAL,
        {
            "dp_sgd": [52.1, 56.2, 58.5, 59.5, 61.4],
            "dp_kfac_pink": [53.6, 57.6, 59.8, 60.9, 62.7],
            "dp_kfac_public": [53.1, 57.3, 59.6, 60.6, 62.4],
            "nonprivate": [68.3],
        },
    ),
    ("paper_stackoverflow", "stackoverflow", "bert"): (
        _USUAL,
        {
            "dp_sgd": [78.9, 89.5, 92.9, 93.6, 94.6],
            "dp_kfac_pink": [81.3, 91.8, 95.4, 95.9, 96.5],
            "dp_kfac_public": [89.8, 96.1, 97.5, 97.9, 98.2],
            "nonprivate": [99],
        },
    ),
    ("paper_imdb", "imdb", "logreg"): (
        (0.5, 1, 8),
        {
            "dp_sgd": [82.1, 82.9, 83.2],
            "dp_kfac_pink": [83.5, 85.1, 86.0],
            "dp_kfac_public": [83.5, 85.1, 86.0],
            "nonprivate": [88],
        },
    ),
    # The paper labels these epsilon 1, and its script has 2.
    ("paper_transfer", "fashion_mnist", "cnn"): (
        (2,),
        {
            "dp_sgd": [83.5],
            "dp_kfac_public": [87.6],
            "dp_kfac_pink": [87.8],
            "dp_kfac_oracle": [88.3],
        },
    ),
    ("paper_transfer", "pathmnist", "cnn"): (
        (2,),
        {
            "dp_sgd": [68.5],
            "dp_kfac_public": [73.4],
            "dp_kfac_pink": [78.2],
            "dp_kfac_oracle": [78.4],
        },
    ),
}


def published(cell: Cell) -> float | None:
    """Look up the DP-KFC paper's figure for a cell, if it has one."""
    settings = cell.settings
    experiment, *others = {run.result.get("experiment") for run in cell.runs.values()}
    key = (str(experiment), settings["dataset"], settings["model"])
    if others or key not in _TABLES or settings.get("fast"):
        return None
    epsilons, methods = _TABLES[key]
    figures = methods.get(settings["method"], [])
    if settings["method"] == "nonprivate" and figures:
        return figures[0]
    epsilon = settings.get("epsilon", settings.get("noise_of_epsilon"))
    return dict(zip(epsilons, figures, strict=False)).get(epsilon)
