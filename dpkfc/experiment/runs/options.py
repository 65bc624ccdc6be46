"""The config of a session and of its tracker. It loads without torch."""

from typing import Literal

from dpkfc.options import Node, option


class Selecting(Node):
    """Marks a run as a trial of task=select, which sets these keys."""

    trials: float | None = option(
        "the mean number of trials that epsilon covers", ge=1, default=None
    )
    metric: Literal["accuracy", "brier", "rmse"] = option("of the noisy score", default="accuracy")


class SessionOptions(Node):
    """When a run evaluates and saves, and what it may record."""

    release: bool = option("cryptographic noise, to share weights; the default on your own data")
    eval_epochs: float = option("epochs between evaluations", gt=0, affects=False)
    eval_start: bool = option("evaluate before the first step too", default=False, affects=False)
    diagnostics: bool = option("log unprotected training loss and norms under nonprivate/")
    trial: bool = option("leave the test set unread, as task=tune does", default=False)
    selection: Selecting = option("", default=Selecting(), affects=lambda c: c.selection.trials)
    fast: bool = option("a few steps only, as a smoke test")
    checkpoint_seconds: float = option("the most time between checkpoints", ge=0, affects=False)


class Wandb(Node):
    """Where runs are mirrored in Weights & Biases."""

    mode: Literal["auto", "online", "offline", "disabled"] = option(
        "auto: online if there is a key"
    )
    project: str = option("the W&B project; by default $WANDB_PROJECT, or dpkfc")
    entity: str | None = option("the W&B team or user; by default $WANDB_ENTITY")
    tags: list[str] = option("further tags")
    share_held_out: bool = option("send held-out metrics and the run id even with release=true")
