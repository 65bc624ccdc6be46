import json

import torch

from dpkfc import registry
from dpkfc.tasks.audited import AuditedRun
from tests.commands import PLUGINS, config_of, run

SMALL = "model=logreg epochs=2 batch_size=256 kfac.probes=64 wandb.mode=disabled"


def finding_of(*parts):
    config = config_of(*parts, folders=[PLUGINS])
    return registry.audits.build(config.audit, AuditedRun(config, torch.device("cpu")))


def failed(finding):
    return {check.name for check in finding.checks if finding.fails(check)}


def records(output_root):
    return [json.loads(path.read_text()) for path in sorted(output_root.rglob("audit.json"))]


def audit(output_root, *parts):
    """Returns the record of the one audit under `output_root`."""
    run(output_root, "task=audit", *parts)
    (record,) = records(output_root)
    return record
