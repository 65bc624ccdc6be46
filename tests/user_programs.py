"""Programs that store their state through public names alone, so that any version can run them."""

import pandas as pd
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from transformers import TrainerCallback, TrainingArguments

from dpkfc.integrations.opacus import PrivacyEngine
from dpkfc.integrations.sklearn import PrivateClassifier
from dpkfc.integrations.transformers import PrivateTrainer

STEPS = 10
X = torch.rand(200, 4, generator=torch.Generator().manual_seed(0))
Y = (X[:, 0] > 0.5).long()
FRAME = pd.DataFrame(X.numpy(), columns=[*"abcd"])
BUDGET = {"epsilon": 2.0, "accountant": "rdp"}


class WithLoss(nn.Sequential):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        return logits if labels is None else (functional.cross_entropy(logits, labels), logits)


def opacus(home, until=STEPS):
    engine, model = PrivacyEngine(accountant="rdp", ledger="opacus"), nn.Linear(4, 2)
    model, optimizer, loader = engine.make_private_with_epsilon(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=1.0),
        data_loader=DataLoader(TensorDataset(X, Y), 20),
        target_epsilon=2.0,
        target_delta=1e-5,
        epochs=1,
        max_grad_norm=1.0,
    )
    if (path := home / "opacus.pt").exists():
        engine.load_checkpoint(path=path, module=model)
    for x, y in (next(iter(loader)) for _ in range(until - len(engine.accountant))):
        functional.cross_entropy(model(x), y).backward()
        optimizer.step()
    engine.save_checkpoint(path=path, module=model)
    return engine.get_epsilon(1e-5)


def trainer(home, until=STEPS):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            control.should_training_stop |= state.global_step == until

    options = {"per_device_train_batch_size": 20, "max_steps": STEPS, "save_steps": 1}
    made = PrivateTrainer(
        WithLoss(nn.Linear(4, 2)),
        TrainingArguments(home, report_to=[], use_cpu=True, disable_tqdm=True, **options),
        train_dataset=[{"x": x, "labels": y} for x, y in zip(X, Y, strict=True)],
        callbacks=[Stop],
        ledger="trainer",
        **BUDGET,
    )
    made.train(any(home.glob("checkpoint-*")) or None)
    return made.epsilon()


def estimator():
    roles = {"ranges": {name: [0, 1] for name in FRAME}}
    return PrivateClassifier(8, classes=[0, 1], roles=roles).fit(FRAME, Y)
