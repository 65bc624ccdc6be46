"""The configs of local steps and of sites. They load without torch."""

from typing import Literal

from dpkfc.options import Node, option


class LocalSteps(Node):
    """What each user does with the model under DP-FedAvg."""

    epochs: int = option("a user's passes over their rows, in each round", gt=0, default=1)
    batch_size: int | None = option("rows in a local step; null is all", gt=0, default=32)
    lr: float = option("the learning rate of the local steps", gt=0, default=0.05)
    optimizer: Literal["sgd", "adam"] = option("it starts anew for each user", default="sgd")
    quantile: float | None = option(
        "adapt the clip norm, so that this share of updates is not cut", gt=0, lt=1, default=None
    )


class Sites(Node):
    """Training across sites, which each add their own noise."""

    count: int | None = option("simulate so many sites", gt=0, default=None)
    rounds: int = option("the steps of the run", gt=0, default=50)
    rate: float = option(
        "the share of its users that a site draws a round", gt=0, le=1, default=1.0
    )
    per_round: int | None = option(
        "the sites that are asked a round; null is all", gt=0, default=None
    )
    bits: Literal[4, 8, 16, 32] = option("of each number that is sent", default=32)
    role: Literal["simulation", "site", "coordinator"] = option(
        "the task sets it", default="simulation"
    )
