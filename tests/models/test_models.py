import pytest
import torch

from dpkfc.data import Pixels
from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.assemble import assemble, build_model
from dpkfc.experiment.assembly.devices import CPU
from dpkfc.experiment.assembly.reading import read
from dpkfc.models.backbones import Refit
from tests import standins
from tests.commands import QUICK, config_of, data_of, train, weights_of


def stepped(*parts):
    """The names of the parameters that one private step moves, and of all."""
    config = config_of(QUICK, "fast=true batch_size=3 kfac.probes=2", *parts)
    assembly = assemble(config, read(config), CPU)
    before = {name: value.clone() for name, value in assembly.model.state_dict().items()}
    data = assembly.prepare()
    next(assembly.training.batches())
    assembly.training.step_with(data.fetcher(data.train, CPU))
    after = assembly.model.state_dict()
    return {name for name in before if not torch.equal(before[name], after[name])}, set(before)


@pytest.mark.parametrize("model", ["crossvit", "convnext model.side=32", "timm model.side=32"])
def test_only_the_head_of_a_timm_model_trains(model):
    assert stepped(f"model={model} model.pretrained=false")[0] == {"head.weight", "head.bias"}


def test_batch_statistics_stay_as_published_when_all_trains():
    options = "model.source=test_resnet model.side=32 model.pretrained=false trainable=all"
    moved, names = stepped("model=timm", options)
    buffers = ("running_mean", "running_var", "num_batches_tracked", "scale", "shift")
    assert moved == {name for name in names if not name.endswith(buffers)}


@pytest.mark.parametrize("trainable", ["lora", "all"])
def test_an_encoder_from_a_folder_trains(tmp_path, trainable):
    standins.write_sst2(tmp_path / "sst2")
    paths = [f"data_root={tmp_path}", f"model.source={standins.write_bert(tmp_path / 'bert')}"]
    moved, names = stepped(f"dataset=sst2 model=hf text.length=16 trainable={trainable}", paths)
    assert moved == {n for n in names if trainable == "all" or "lora_" in n or n.startswith("head")}


def test_an_image_encoder_from_a_folder(tmp_path):
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    settings = transformers.ViTConfig(**sizes, num_hidden_layers=1, image_size=32)
    transformers.ViTModel(settings).save_pretrained(tmp_path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path)
    assert stepped("model=hf", [f"model.source={tmp_path}"])[0] == {"head.weight", "head.bias"}


@pytest.mark.parametrize("model", ["timm", "hf"])
def test_a_model_that_is_not_there(model):
    with pytest.raises(UsageError, match="nothing cannot be loaded"):
        stepped(f"model={model} model.source=nothing")


def test_images_reach_a_backbone_on_its_own_scale():
    data = data_of(config_of())
    assert data.pixels == Pixels(top=16)
    refit = Refit(data, 12, mean=[0.2, 0.4, 0.5], deviation=[0.1, 0.2, 0.5])
    found = refit(data.prepare(torch.full((1, 1, 8, 8), 8)))
    torch.testing.assert_close(
        found, torch.tensor([3, 0.5, 0]).view(1, 3, 1, 1).expand(1, 3, 12, 12)
    )


def test_pooling_first_changes_no_result(tmp_path):
    usual, first = (
        weights_of(train(tmp_path / choice, QUICK, f"model=cnn model.pool_first={choice}"))
        for choice in ("false", "true")
    )
    torch.testing.assert_close(first, usual, rtol=0, atol=0)


def test_the_papers_cnn_has_its_size():
    config = config_of("dataset=random_images model=cnn")
    model = build_model(config, data_of(config), CPU, channels_last=False)
    assert sum(p.numel() for p in model.parameters()) == 206_922
