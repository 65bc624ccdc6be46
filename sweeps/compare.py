"""Tune every method on the tasks of docs/choosing.md, and print that page's comparison.

    uv run python sweeps/compare.py mnist imdb
    uv run python sweeps/compare.py adult dataset.path=adult.csv dataset.label=income

Words with an equals sign are added to every run. The runs are ordinary ones, so the same command
goes on where it stopped. They have release=false and charge no ledger, so use public data alone.
"""

import contextlib
import functools
import io
import shlex
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import yaml

from dpkfc.allocator import keep_freed_memory
from dpkfc.experiment.assembly.finding import find
from dpkfc.experiment.config.compose import Composer
from dpkfc.experiment.config.grid import grid
from dpkfc.experiment.report.differences import interval
from dpkfc.tasks.train import train

Point = dict[str, float]
SEEDS = range(1, 6)  # the search uses seed 0
COMMON = "name=compare epsilon=1 lr=auto release=false wandb.mode=disabled"


def grid_settings(name: str) -> str:
    """Read what a grid of rates keeps fixed."""
    text = (Path(__file__).parent / f"rates_{name}.yaml").read_text()
    settings = yaml.safe_load(text)["hydra"]["sweeper"]["params"]
    return " ".join(f"{k}={v}" for k, v in settings.items() if k not in ("lr", "epsilon"))


TASKS = {
    "mnist": grid_settings("mnist_cnn"),
    "fashion": grid_settings("fashion_tanh"),
    "photos": grid_settings("photos_tanh") + " public=photo_patches",
    "imdb": grid_settings("imdb_words") + " public_options.train_split=test",
    "sst2": grid_settings("sst2_head") + " public=imdb public_options.test_split=null",
    "news": grid_settings("news_lora") + " public_options.test_split=null",
    "adult": "dataset=csv batch_size=auto epochs=auto eval_epochs=100",
    "writers": grid_settings("writers"),
}
# Each method has the rate and one option of its own. The others take over DP-SGD's clip norm.
METHODS = {
    "method=dp_sgd": {"clip": 0.1},
    "method=dp_kfac_pink": {"kfac.damping": 0.3},
    "method=dp_kfac_private": {"kfac.private_damping": 0.1},
    "method=dp_kfac_public": {"kfac.damping": 0.3},
    "method=adadps": {"kfac.damping": 0.3},
    "method=dp_sgd optimizer=adambc": {"optimizer.floor": 0.3},
    "method=dp_sgd optimizer=disk": {"optimizer.kappa": 0.5},
}
LEFT_OUT = {"adult": ["method=dp_kfac_public", "method=adadps"]}  # it has no public set
STEPS = {"lr_factor": 2, "clip": 4, "optimizer.floor": 3, "optimizer.kappa": 2}  # 10 for the rest


def neighbours(point: Point, keys: Sequence[str]) -> Iterator[Point]:
    """Move one key a step up or down. At kappa = 1, DiSK has no filter left to weaken."""
    for key in keys:
        for factor in (step := STEPS.get(key, 10), 1 / step):
            if key != "optimizer.kappa" or point[key] * factor <= 1:
                yield point | {key: float(f"{point[key] * factor:.6g}")}


def climb(score: Callable[[Point], float], point: Point, keys: Sequence[str]) -> Point:
    """Go to a better neighbour until there is none, so that no winner is at the end of a range."""
    while better := next((x for x in neighbours(point, keys) if score(x) > score(point)), None):
        point = better
    return point


@functools.cache
def result_of(command: str) -> Mapping[str, float]:
    """Train a run unless it is complete, and read its result. The last of equal keys wins."""
    words = {word.partition("=")[0]: word for word in shlex.split(command)}
    composer = Composer(())
    (config,) = map(composer.config, grid(composer, [*words.values()]))
    with contextlib.redirect_stdout(io.StringIO()):
        train(config)
    return find(config).folder.result()


def compare(task: str, overrides: str) -> None:
    """Print each method's winning settings, and its test score over five further seeds."""
    metric = "auc" if task == "adult" else "accuracy"

    def score(point: Point, method: str, split: str = "validation", seed: int = 0) -> float:
        rows = "validation=0.1 trial=true" if split == "validation" else "validation=0"
        command = f"{COMMON} {TASKS[task]} {method} {written(point)} {rows} seed={seed} {overrides}"
        return 100 * (result_of(command)[f"{split}_{metric}"] or 0)

    start, baseline = {"lr_factor": 1.0}, []
    for method, own in METHODS.items():
        if method in LEFT_OUT.get(task, ()):
            continue
        best = climb(functools.partial(score, method=method), start | own, ["lr_factor", *own])
        scores = [score(best, method, "test", seed) for seed in SEEDS]
        if not baseline:
            start, baseline = best, scores
            figure = f"{statistics.mean(scores):.2f} ± {statistics.stdev(scores):.2f}"
        else:
            gains = [x - y for x, y in zip(scores, baseline, strict=True)]
            low, high = interval(gains) or (0, 0)
            figure = f"{statistics.mean(gains):+.2f} ± {(high - low) / 2:.2f}"
        print(task, method, written(best), figure, sep=" | ", flush=True)


def written(point: Point) -> str:
    """Write a point as overrides."""
    return " ".join(f"{key}={value:g}" for key, value in point.items())


if __name__ == "__main__":
    keep_freed_memory()
    names = [word for word in sys.argv[1:] if "=" not in word]
    if not names or set(names) - TASKS.keys():
        sys.exit(f"name one or more of {', '.join(TASKS)}")
    overrides = [word for word in sys.argv[1:] if "=" in word]
    varied = {"method", "seed", "validation", "lr_factor"}.union(*METHODS.values())
    if taken := varied & {word.partition("=")[0] for word in overrides}:
        sys.exit(f"leave out {', '.join(sorted(taken))}, which the comparison varies")
    for name in names:
        compare(name, shlex.join(overrides))
