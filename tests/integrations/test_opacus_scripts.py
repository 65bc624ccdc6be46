"""Scripts as people write them for Opacus, with only the import of PrivacyEngine changed."""

import copy
import io
import math

import lightning
import opacus
import pytest
import torch
from accelerate import Accelerator
from opacus.data_loader import DPDataLoader
from opacus.lightning import DPLightningDataModule
from opacus.utils import batch_memory_manager as theirs
from torch import nn
from torch.nn import functional
from torch.utils import data

import dpkfc
from dpkfc.integrations import opacus as ours
from tests.integrations.test_opacus import epoch, private
from tests.layers import small_cnn, small_images

pytestmark = pytest.mark.filterwarnings(
    "ignore:Secure RNG", "ignore:Full backward hook", "ignore:with a noise_generator"
)
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "accelerator": "cpu"}


def seeded(model, size=64, batch_size=16, **options):
    torch.manual_seed(0)
    generator = torch.Generator().manual_seed(0)
    rows, model = small_images(size), copy.deepcopy(model)
    return private(model, rows, batch_size, noise_generator=generator, **options)


def in_parts(module, limit):
    def wrapped(loader, optimizer):
        return module.wrap_data_loader(
            data_loader=loader, max_batch_size=limit, optimizer=optimizer
        )

    return wrapped


@pytest.mark.parametrize("batch_size", [16, 1])  # with 1, a third of the batches are empty
@pytest.mark.parametrize(
    ("wrap", "workers"),
    [
        (in_parts(theirs, 3), 0),
        (in_parts(theirs, 3), 2),
        (in_parts(ours, 3), 0),
        (lambda loader, _: Accelerator(cpu=True).prepare(loader), 0),
    ],
    ids=["Opacus's parts", "with workers", "our parts", "Accelerate"],
)
def test_a_loader_that_is_built_around_ours_takes_the_same_steps(
    wrap, workers, batch_size, request
):
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    torch.set_default_dtype(torch.float64)  # 64 noisy steps would blow up float32's rounding
    start, weights = small_cnn(), []
    for wrapper in (lambda loader, _: loader, wrap):
        options = {"loader": {"num_workers": workers}, "batch_size": batch_size}
        engine, model, optimizer, loader = seeded(start, 32, **options)
        for _ in range(2):
            epoch(model, optimizer, wrapper(loader, optimizer))
        assert len(engine.accountant) == 64 // batch_size
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights)


def test_a_batch_that_such_a_loader_skips_is_refused():
    _, model, optimizer, loader = seeded(small_cnn(), 400, 100)
    assert len(in_parts(theirs, 25)(loader, optimizer)) == 16
    parts = in_parts(theirs, 1000)(loader, optimizer)
    with pytest.raises(dpkfc.UsageError, match="fresh batch"):
        epoch(model, optimizer, [*parts][1:])


def test_a_loop_that_leaves_its_epoch_early_is_told():
    _, model, optimizer, loader = private()
    with pytest.warns(UserWarning, match="after 2 of an epoch's 4 steps"):
        epoch(model, optimizer, (batch for _, batch in zip(range(2), loader, strict=False)))


@pytest.mark.parametrize("how", ["own model", "wrap_model=False", "GradScaler", "FedProx"])
def test_weights_agree_with_opacus(how):
    start, (x, y), weights = small_cnn(), small_images(32), []
    batches = [(x[rows], y[rows]) for rows in (torch.rand(20, 32) < 0.3)]
    for engine in (opacus.PrivacyEngine(), ours.PrivacyEngine()):
        is_ours, model = isinstance(engine, ours.PrivacyEngine), copy.deepcopy(start)
        options = {"wrap_model": how != "wrap_model=False", "noise_multiplier": 0}
        _, _, optimizer, _ = private(model, engine=engine, lr=0.05, **options)
        scaler = torch.amp.GradScaler(
            "cpu", growth_interval=3, enabled=is_ours and how == "GradScaler"
        )
        for inputs, targets in batches:
            optimizer.zero_grad()
            loss = functional.cross_entropy(model(inputs), targets)
            pulls = [p - q for p, q in zip(model.parameters(), start.parameters(), strict=True)]
            if how == "FedProx" and is_ours:
                loss += 0.8 / 2 * sum(pull.norm(2) ** 2 for pull in pulls)
            scaler.scale(loss).backward()
            if how == "FedProx" and not is_ours:  # Opacus would drop the penalty
                optimizer.pre_step()
                for p, pull in zip(model.parameters(), pulls, strict=True):
                    p.grad += 0.8 * pull.detach()
                optimizer.original_optimizer.step()
            else:
                scaler.step(optimizer)
                scaler.update()
        weights.append(model.state_dict())
    torch.testing.assert_close(*weights, rtol=0, atol=1e-4)
    assert not torch.allclose(weights[1]["0.weight"], start[0].weight, atol=3e-3)


@pytest.mark.parametrize(
    "penalty",
    [
        lambda model, x: (x @ model.weight.T).mean(),
        lambda model, x: (model.weight[0] - x).square().mean(),
        lambda model, x: (model.weight - x[:, None]).square().mean(),
    ],
)
def test_a_penalty_that_reads_rows_is_refused(penalty):
    rows = torch.randn(32, 4), torch.arange(32) % 2
    *_, loader = private(model := nn.Linear(4, 2), rows, 32)
    x, y = next(iter(loader))
    with pytest.raises(dpkfc.UsageError, match="by another way"):
        (functional.cross_entropy(model(x), y) + penalty(model, x)).backward()


@pytest.mark.parametrize("uses_returned", [True, False])
def test_a_poisson_loader_keeps_its_rate(uses_returned):
    own = DPDataLoader(data.TensorDataset(*small_images(100)), sample_rate=0.3)
    engine, model = ours.PrivacyEngine(), small_cnn()
    _, optimizer, returned = engine.make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.1),
        data_loader=own,
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    epoch(model, optimizer, returned if uses_returned else own)
    assert engine.accountant.history == [(1.0, 0.3, 3)]


def test_hooks_can_be_paused_for_public_rows_and_removed():
    engine, wrapped, optimizer, loader = private(model := small_cnn(), noise_multiplier=2.0)
    epoch(model, optimizer, loader)
    plain, public = copy.deepcopy(model), small_images(5)
    functional.cross_entropy(plain(public[0]), public[1]).backward()
    wrapped.disable_hooks()
    epoch(model, optimizer, [public])
    torch.testing.assert_close(model[0].weight.grad, plain[0].weight.grad)
    wrapped.enable_hooks()
    epoch(model, optimizer, loader)
    reference = opacus.accountants.RDPAccountant()
    reference.history = [(2.0, 0.25, 8)]
    expected = reference.get_privacy_spent(delta=1e-5, alphas=[*range(2, 33)])
    assert engine.accountant.get_privacy_spent(delta=1e-5) == pytest.approx(expected, rel=0.01)
    torch.save(model, saved := io.BytesIO())
    assert b"dpkfc" not in saved.getvalue()
    wrapped.remove_hooks()
    assert "forward" not in vars(model)


def test_private_rows_under_paused_hooks_void_the_guarantee():
    engine, model, optimizer, loader = private()
    model.disable_hooks()
    with pytest.warns(UserWarning, match="neither clipped nor noised"):
        epoch(model, optimizer, loader)
    assert engine.get_epsilon(1e-5) == math.inf


def test_a_generator_may_step_before_its_private_critic():
    generator, rows = nn.Linear(2, 4), (torch.randn(64, 4), torch.zeros(64))
    engine, critic, optimizer, loader = private(nn.Linear(4, 1), rows, 32)
    own, start = torch.optim.SGD(generator.parameters(), 0.1), generator.weight.clone()
    for real, _ in loader:
        own.zero_grad()
        functional.softplus(-critic(fake := generator(torch.randn(len(real), 2)))).mean().backward()
        own.step()
        optimizer.zero_grad()
        losses = functional.softplus(-critic(real)) + functional.softplus(critic(fake.detach()))
        losses.mean().backward()
        optimizer.step()
    assert (len(engine.accountant), engine.get_epsilon(1e-5) < 10) == (2, True)
    assert not torch.equal(generator.weight, start)
    with pytest.raises(dpkfc.UsageError, match="trainable layer outside it"):
        epoch(lambda x: critic(generator(x[:, :2])), optimizer, loader, lambda z, _: z.mean())


class Lit(lightning.LightningModule):
    """Makes itself private with the trainer's loader, and calls itself."""

    def __init__(self):
        super().__init__()
        self.net, self.engine = small_cnn(), ours.PrivacyEngine()

    def forward(self, x):
        return self.net(x)

    def configure_optimizers(self):
        return self.engine.make_private(
            module=self,
            optimizer=torch.optim.SGD(self.parameters(), 0.1),
            data_loader=self.trainer.fit_loop._data_source.dataloader(),
            noise_multiplier=1.0,
            max_grad_norm=1.0,
        )[1]

    def training_step(self, batch, index):
        self.log("loss", loss := functional.cross_entropy(self(batch[0]), batch[1]))
        return loss


@pytest.mark.filterwarnings("ignore")
def test_a_lightning_module_makes_itself_private():
    class Images(lightning.LightningDataModule):
        def train_dataloader(self):
            return data.DataLoader(data.TensorDataset(*small_images(64)), 16)

    class Private(Images):
        def train_dataloader(self):
            return DPLightningDataModule(Images()).train_dataloader()

    start = (model := Lit()).net[0].weight.clone()
    lightning.Trainer(max_epochs=2, **QUIET).fit(model, datamodule=Private())
    assert model.engine.accountant.history == [(1.0, 0.25, 8)]
    assert not torch.equal(model.net[0].weight, start)


@pytest.mark.filterwarnings("ignore")
def test_lightning_takes_every_step_of_batches_in_parts():
    model = Lit()
    engine, _, optimizer, loader = private(model, small_images(160), 16)
    model.configure_optimizers = lambda: optimizer
    parts = ours.wrap_data_loader(data_loader=loader, max_batch_size=8, optimizer=optimizer)
    (trainer := lightning.Trainer(max_epochs=3, **QUIET)).fit(model, parts)
    assert (len(engine.accountant), trainer.global_step) == (30, 3 * len(parts))


@pytest.mark.parametrize("batch_size", [8, 1])
def test_a_first_recurrent_state_is_part_of_the_batch(batch_size):
    class Recurrent(nn.GRU):
        def forward(self, x, hidden):
            return super().forward(x, hidden)[0][:, -1]

    rows = torch.randn(16, 5, 2), torch.arange(16) % 3
    engine, model, optimizer, loader = private(Recurrent(2, 3, batch_first=True), rows, batch_size)
    epoch(lambda x: model(x, torch.zeros(1, len(x), 3)), optimizer, loader)
    assert len(engine.accountant) == 16 // batch_size


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["Accelerate", "Fabric", "Fabric first"])
def test_a_framework_may_wrap_the_model_in_autocast(how):
    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-mixed")
    start = (model := small_cnn())[0].weight.clone()
    own = fabric.setup_module(model) if how == "Fabric first" else model
    engine, wrapped, optimizer, loader = private(own)
    if how == "Accelerate":  # as its prepare does, without its state for the whole process
        own.forward = torch.autocast("cpu")(own.forward)
    own = fabric.setup_module(wrapped) if how == "Fabric" else own
    for x, y in loader:
        fabric.backward(functional.cross_entropy(own(x), y))
        optimizer.step()
    assert (len(engine.accountant), torch.is_autocast_enabled("cpu")) == (4, False)
    assert not torch.equal(model[0].weight, start)


def test_stepping_the_wrong_optimizer_is_never_silent():
    _, model, optimizer, loader = private(batch_size=32)
    epoch(model, optimizer.original_optimizer, loader)
    with pytest.warns(UserWarning, match="trained nothing"):
        epoch(model, optimizer.original_optimizer, loader)


def test_an_optimizer_of_another_copy_is_named():
    model, rows = small_cnn(), {"dataset_size": 100, "batch_size": 10, "epochs": 1}
    with pytest.raises(dpkfc.UsageError, match="make the optimizer from that copy"):
        dpkfc.make_private(
            copy.deepcopy(model),
            torch.optim.SGD(model.parameters(), 0.1),
            nn.CrossEntropyLoss(reduction="none"),
            epsilon=1.0,
            clip=1.0,
            **rows,
        )
