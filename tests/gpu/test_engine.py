"""The engine and the noise on a GPU: the oracle's sums, and the CPU's refusals."""

import pytest
import torch
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional

import dpkfc
from dpkfc.engine.batches import to_device
from dpkfc.engine.devices import has_float64, moved
from dpkfc.errors import UnsupportedModelError
from dpkfc.experiment.benchmark.device import check_device
from dpkfc.privacy.dropout import keyed
from dpkfc.privacy.noise import GaussianNoise
from dpkfc.privacy.streams import Streams
from tests import standins
from tests.engine.test_layers import CASES
from tests.layers import Custom, random_targets, small_cnn, small_images
from tests.oracle import assert_matches_with, cross_entropy, double, squared_error
from tests.training.test_devices import PORTABLE, private_for

pytestmark = pytest.mark.gpu
CPU = torch.device("cpu")


def skip_what_is_not_simulated(gpu, model):
    is_sparse = any(getattr(layer, "sparse", False) for layer in model.modules())
    is_recurrent = any(isinstance(layer, nn.LSTM | nn.GRU) for layer in model.modules())
    if gpu.type == "sim" and (is_sparse or is_recurrent):
        pytest.skip("the simulated device has no LSTM, GRU or sparse tensor")


@pytest.mark.parametrize("case", PORTABLE)
def test_layers(gpu, case, kind):
    model, inputs = CASES[case]()
    skip_what_is_not_simulated(gpu, model)
    if has_float64(gpu):  # which allows a far tighter comparison
        model, inputs = model.double(), double(inputs)
    batch = (to_device(x, gpu) for x in (inputs, random_targets(model, inputs)))
    assert_matches_with(kind, model.to(gpu), squared_error, *batch)


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("autocast", [None, torch.bfloat16])
def test_a_step_does_not_wait_for_the_gpu(gpu, gpu_name, seed, autocast):
    if gpu_name != "cuda":
        pytest.skip("without float64, the noise is added on the CPU")
    kfac = dpkfc.Kfac(dpkfc.PinkNoise((1, 8, 8)), refresh_epochs=None)
    private = private_for(
        small_cnn().to(gpu), cross_entropy, 40, seed=seed, autocast=autocast, preconditioner=kfac
    )
    (x, y), backend = small_images(40), torch.get_device_module(gpu)
    try:
        for batch in private.batches():
            private.step(x[batch], y[batch])
            backend.set_sync_debug_mode("error")
    finally:
        backend.set_sync_debug_mode("default")
    assert all(p.isfinite().all() for p in private.model.parameters())


@pytest.mark.parametrize("seed", [0, None])
def test_noise(gpu, seed):
    noise, host = GaussianNoise(2.0, Streams.create(seed)), torch.zeros(2**17)
    device = host.to(gpu)
    noise.add_to([device], 0)
    noise.add_to([host], 0)
    assert float(device.std()) == pytest.approx(2, rel=0.01)
    if seed is None:
        torch.testing.assert_close(device.cpu(), host)


@pytest.mark.parametrize("seed", [0, None])
def test_dropout_follows_the_streams_and_leaves_the_devices_generator_alone(gpu, seed):
    streams, backend = Streams.create(seed), torch.get_device_module(gpu)

    def mask(step):
        with keyed(streams, "dropout", step, gpu):
            return functional.dropout(torch.ones(200, device=gpu)).tolist()

    before = backend.get_rng_state(gpu)
    assert mask(0) == mask(0) != mask(1)
    assert torch.equal(backend.get_rng_state(gpu), before)


def test_dropout_stays_on_the_fast_path(gpu):
    """A warning of the slow path is an error in these tests."""
    model = nn.Sequential(nn.Linear(6, 40), nn.Dropout(), nn.Linear(40, 3)).to(gpu)
    found = dpkfc.clipped_sum(model, cross_entropy, torch.randn(5, 6), torch.ones(5).long(), clip=1)
    assert (found.norms > 0).all()


def test_a_model_may_draw_from_a_generator_of_its_own(gpu):
    def masked(model, x):
        keep = torch.empty(6, device=gpu).bernoulli_(generator=torch.Generator(gpu).manual_seed(0))
        return model.layer(x * keep)

    model = Custom(masked, layer=nn.Linear(6, 3)).to(gpu)
    found = dpkfc.clipped_sum(model, cross_entropy, torch.randn(5, 6), torch.ones(5).long(), clip=1)
    assert (found.norms > 0).all()


def test_a_clipping_rule_of_ones_own_gives_the_cpus_sum(gpu):
    def sums(device):
        rule = {"clipping": lambda norm, clip: clip / (norm + torch.tensor([0.5]))}
        found = dpkfc.clipped_sum(model.to(device), cross_entropy, *batch, clip=1, **rule)
        return moved(found.gradients, CPU)

    model, batch = small_cnn(), small_images(5)
    torch.testing.assert_close(sums(CPU), sums(gpu), rtol=1e-2, atol=1e-3)


def by_position(logits, ids):
    return functional.cross_entropy(logits.mT, ids, reduction="none")


def gathered(logits, ids):
    return -logits.log_softmax(2).gather(2, ids[:, :, None])[:, :, 0]


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)

    def forward(self, ids, attention_mask=None):
        self.mask = attention_mask
        return self.head(self.table(ids))


def over_the_batchs_tokens(model, logits, ids):
    return by_position(logits, ids).sum(1) / (ids != -100).sum(1).float().mean()


def gathered_over_the_batchs_mask(model, logits, ids):
    return gathered(logits, ids).sum(1) / model.mask.sum(1).float().mean()


def slightly_mixed(model, logits, ids):
    return (losses := by_position(logits, ids).sum(1)) + 3e-3 * losses.mean()


LOSSES = {  # each with whether it is valid
    "mean": (lambda model, *x: by_position(*x).mean(1), True),
    "gather": (lambda model, *x: gathered(*x).mean(1), True),
    "one_hot": (lambda model, x, ids: -(x * functional.one_hot(ids, 5)).mean((1, 2)), True),
    "distribution": (lambda model, x, ids: -Categorical(logits=x).log_prob(ids).mean(1), True),
    "subscript": (lambda model, x, ids: x[:, :, 0].mul(x.new_ones(5)[ids]).mean(1), True),
    "over the batch's tokens": (over_the_batchs_tokens, False),
    "gathered over the batch's mask": (gathered_over_the_batchs_mask, False),
    "slightly mixed": (slightly_mixed, False),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("masked", [False, True])
def test_a_loss_is_refused_on_a_gpu_just_if_it_is_on_the_cpu(gpu, loss, masked):
    (function, is_valid), model = LOSSES[loss], Tagger()
    ids = torch.randint(5, (4, 10))
    masked |= "mask" in loss
    inputs = {"ids": ids} | ({"attention_mask": torch.ones_like(ids)} if masked else {})

    def norms(device):
        batch = (to_device(x, device) for x in (inputs, ids))
        found = dpkfc.clipped_sum(model.to(device), lambda *x: function(model, *x), *batch, clip=1)
        return found.norms.cpu()

    if is_valid:
        torch.testing.assert_close(norms(CPU), norms(gpu), rtol=1e-3, atol=0)
    for device in () if is_valid else (CPU, gpu):
        with pytest.raises(UnsupportedModelError, match="mixes examples"):
            norms(device)


def test_a_model_that_takes_only_chances_is_checked_on_such(gpu):
    """The varied examples leave [0, 1], on which a GPU's kernel asserts."""

    def reconstruction(model, x):
        return functional.binary_cross_entropy(model.layer(x).sigmoid(), x, reduction="none")

    model, x = Custom(reconstruction, layer=nn.Linear(4, 4)).to(gpu), torch.rand(5, 4).to(gpu)
    assert_matches_with("none", model, squared_error, x, 0 * x)


@pytest.mark.filterwarnings("ignore::dpkfc.errors.SlowPathWarning")
@pytest.mark.parametrize("kind", [nn.RNN, nn.LSTM])
def test_the_device_check_takes_a_recurrent_model(gpu, kind):
    model = Custom(lambda m, x: m.layer(x)[0][:, -1], layer=kind(3, 4, batch_first=True))
    skip_what_is_not_simulated(gpu, model)
    batch = torch.randn(3, 5, 3).to(gpu), torch.tensor([0, 1, 2]).to(gpu)
    assert "the noise is right" in check_device(model.to(gpu), cross_entropy, *batch)


def test_trainer_trains_a_published_model_as_on_the_cpu_and_asks_the_hub_for_nothing(gpu, tmp_path):
    import transformers

    from tests.integrations.test_trainer import trainer_of

    def weights(use_cpu):
        model = transformers.AutoModelForCausalLM.from_pretrained(
            tmp_path / "gpt2", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0
        )
        args = {"max_steps": 2, "optim": "sgd", "learning_rate": 1.0, "use_cpu": True}
        trainer = trainer_of(tmp_path / str(use_cpu), model, args, noise_multiplier=0, noise_seed=0)
        model.to(device := CPU if use_cpu else gpu)
        trainer.args.__dict__["_setup_devices"] = device  # transformers knows no simulated one
        trainer.accelerator.device_placement = False
        trainer.train()
        assert next(model.parameters()).device.type == device.type
        assert not getattr(model, "use_kernels", False)
        return {name: x.cpu() for name, x in model.state_dict().items()}

    standins.write_gpt2(tmp_path / "gpt2")
    torch.testing.assert_close(weights(False), weights(True), rtol=1e-3, atol=1e-4)
