"""task=curve."""

from functools import partial
from statistics import NormalDist
from typing import Annotated, Any

import torch
from torch.nn import functional

from dpkfc.data.spelling import date_of
from dpkfc.data.tables.encoding import table_of
from dpkfc.experiment.config.schema import Config
from dpkfc.privacy.rounding import format_epsilon
from dpkfc.registry import option, tasks
from dpkfc.shipping.model import finished_result, load
from dpkfc.tasks.train import trained


@tasks.register("curve")
def curve(
    config: Config, *, points: Annotated[int, option("along each input", ge=2, le=1000)] = 101
) -> None:
    """Encode a small table once, and write its curve with a band, as a table and as a figure."""
    from dpkfc.experiment.report import inference
    from dpkfc.experiment.report.artifacts import write_artifacts

    run = trained(config, "convcnp").folder.path
    model, epsilon = load(run), finished_result(run)["epsilon"]
    table: Any = table_of(model.schema.encoder)
    axes = [torch.linspace(-1, 1, points, dtype=torch.float64)] * len(table.columns)
    places = torch.cartesian_prod(*axes).view(-1, len(axes))
    features = functional.pad(places[:, :, None], (0, 1)).flatten(1).float()  # none is missing
    with torch.no_grad():
        outputs = zip(*map(model.module, features.split(4096)), strict=True)
        mean, deviation = (torch.cat(parts)[:, 0] for parts in [*outputs][:2])
    mean, unit = model.objective.predictions(mean), model.objective.predictions
    deviation = unit(deviation) - unit(0 * deviation)
    inputs = []
    for column, own in zip(table.columns.values(), places.T, strict=True):
        unscaled = column.low + (own + 1) / 2 * (column.high - column.low)
        values = unscaled.round(decimals=9).tolist()
        inputs.append([*map(date_of, values)] if column.kind == "dates" else values)
    reach = NormalDist().inv_cdf(0.975) * deviation
    band = torch.stack([mean, deviation, mean - reach, mean + reach]).tolist()
    own_names = ("mean", "deviation", "low", "high")
    names = [*(x + "_" * (x in own_names) for x in table.columns), *own_names]
    rows = [dict(zip(names, row, strict=True)) for row in zip(*inputs, *band, strict=True)]
    promise = "no guarantee" if epsilon is None else f"epsilon {format_epsilon(epsilon)}"
    draw = partial(inference.curve, model.schema.source.labels[0])
    write_artifacts(run / "curve", {"curve": rows}, draw, [f"DPConvCNP, {promise}"])
    print(f"\nsaved to {run / 'curve'}: curve.csv and figure.pdf")
