import stat
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn

from dpkfc.errors import UnsupportedModelError, UsageError
from dpkfc.experiment.assembly.assemble import assemble
from dpkfc.experiment.assembly.devices import CPU
from dpkfc.experiment.assembly.reading import read
from dpkfc.models.classifier import Classifier
from dpkfc.models.features import Features
from tests import standins
from tests.commands import QUICK, config_of, data_of, result_of, run, train, weights_of


@pytest.fixture
def digits():
    return data_of(config_of("validation=0.2"))


def features_of(folder, *layers):
    torch.manual_seed(0)
    backbone = nn.Sequential(nn.Flatten(), nn.Linear(64, 6), *layers).requires_grad_(False)
    return Features(Classifier(backbone.eval(), nn.Linear(6, 10)), folder, CPU, None, 100)


def test_cached_features_are_the_backbones_output(tmp_path, digits):
    features = features_of(tmp_path)
    for _ in ("computed", "read"):
        for name, split in features.of(digits).splits.items():
            expected = features.model.backbone(digits.prepare(digits.splits[name].inputs))
            torch.testing.assert_close(split.inputs, expected)


def test_features_keep_each_rows_user(tmp_path, digits):
    """Or a selection would score all of a user's rows, under the noise for one."""
    users = np.arange(len(digits.train), dtype=np.uint64) // 4
    train, validation = replace(digits.train, users=users).hold_out(0.3, 0, "validation")
    found = features_of(tmp_path).of(replace(digits, train=train, validation=validation))
    assert len(found.validation.one_row_each()) == validation.units < len(validation) / 3


def test_the_cache_goes_by_content(tmp_path, digits):
    def files_after(features, data):
        features.of(data)
        return len(list(tmp_path.glob("*.npy")))

    assert files_after(features_of(tmp_path), digits) == 1  # all splits are cut from one table
    assert files_after(features_of(tmp_path), data_of(config_of("split_seed=3"))) == 1
    assert files_after(features_of(tmp_path, nn.Tanh()), digits) == 2
    other_weights = features_of(tmp_path)
    other_weights.model.backbone[1].bias += 1
    assert files_after(other_weights, digits) == 3


def test_only_the_owner_can_read_the_cache(tmp_path, digits, capsys):
    (folder := tmp_path / "features").mkdir(mode=0o777)
    features_of(folder).of(digits)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.glob("*.npy"))]
    assert modes == [0o700, 0o600]
    assert "private data" in capsys.readouterr().err


@pytest.mark.parametrize("kept", [0, 50, 1000])
def test_a_truncated_cache_is_computed_again(tmp_path, digits, kept):
    expected = features_of(tmp_path).of(digits).train.inputs
    (path,) = tmp_path.glob("*.npy")
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.warns(UserWarning, match="damaged"):
        assert torch.equal(features_of(tmp_path).of(digits).train.inputs, expected)


def test_a_cache_that_cannot_be_written(tmp_path, digits):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="Set cache_root"):
        features_of(tmp_path / "file" / "features").of(digits)


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.sum()
        return x


class Gain(nn.Module):
    gain = 1

    def forward(self, x):
        return self.gain * x


def test_a_change_to_the_backbones_code_is_noticed(tmp_path, digits, monkeypatch):
    before = features_of(tmp_path, Gain()).of(digits).train.inputs
    monkeypatch.setattr(Gain, "gain", 2)
    torch.testing.assert_close(features_of(tmp_path, Gain()).of(digits).train.inputs, 2 * before)


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize(
    "layer", [Centred(), Remembering(), nn.BatchNorm1d(6, track_running_stats=False)]
)
def test_a_backbone_that_mixes_or_keeps_examples_is_refused(tmp_path, digits, layer, cached):
    features = features_of(tmp_path if cached else None, layer)
    nn.init.zeros_(features.model.head.weight)
    with pytest.raises(UnsupportedModelError):
        features.of(digits)
    assert not list(tmp_path.glob("*.npy"))


@pytest.fixture
def bert(tmp_path):
    standins.write_sst2(tmp_path / "sst2")
    source = standins.write_bert(tmp_path / "bert")
    paths = [f"data_root={tmp_path}", f"cache_root={tmp_path}", f"model.source={source}"]
    return QUICK, "dataset=sst2 model=hf text.length=16 batch_size=20", paths


@pytest.mark.parametrize("pooling", ["mean", "first", "pooled"])
def test_texts_without_their_padding_give_the_same_features(bert, pooling):
    config = config_of(*bert, f"model.pooling={pooling}")
    assembly, data = assemble(config, read(config), CPU), data_of(config)
    expected = assembly.model.backbone(data.prepare(data.train.inputs))
    torch.testing.assert_close(assembly.prepare().train.inputs, expected)


def test_a_run_on_features_saves_the_whole_model(tmp_path, bert):
    folder, config = train(tmp_path / "out", *bert), config_of(*bert)
    model, data = assemble(config, read(config), CPU).model.eval(), data_of(config)
    model.load_state_dict(weights_of(folder))
    loss = nn.functional.cross_entropy(model(**data.prepare(data.test.inputs)), data.test.targets)
    assert result_of(folder)["test_loss"] == pytest.approx(loss.item(), rel=1e-4)


def test_seeds_and_methods_share_the_cache(tmp_path, bert):
    for options in ("seed=0", "seed=1", "method=dp_sgd epsilon=1"):
        run(tmp_path / "out", *bert, options)
    assert len(list(tmp_path.glob("features/*.npy"))) == 4  # two splits, and two sets of probes
