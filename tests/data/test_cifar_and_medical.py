import hashlib
import pickle
import shutil
import struct
from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest
import torch

from dpkfc.data import DataRequest
from dpkfc.data.benchmarks import cifar, medical
from dpkfc.errors import UsageError
from dpkfc.experiment.config.compose import Composer
from dpkfc.training.metrics import of_classes
from tests.commands import QUICK, metrics_of, result_of, train


def python2_pickle(pixels, labels, label_key):
    """As Python 2 wrote it: byte strings for text, and NumPy's old module name."""

    def text(content):
        return b"T" + struct.pack("<I", len(content)) + content

    def number(value):
        return b"J" + struct.pack("<i", value)

    dtype = (
        b"cnumpy\ndtype\n"
        + text(b"u1")
        + b"K\x00K\x01\x87R(K\x03"
        + text(b"|")
        + b"NNN"
        + 2 * number(-1)
        + b"K\x00tb"
    )
    array = (
        b"cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85"
        + text(b"b")
        + b"\x87R(K\x01"
    )
    array += (
        number(len(pixels))
        + number(3072)
        + b"\x86"
        + dtype
        + b"\x89"
        + text(pixels.tobytes())
        + b"tb"
    )
    listed = b"](" + b"".join(map(number, labels)) + b"e"
    return b"\x80\x02}(" + text(b"data") + array + text(label_key.encode()) + listed + b"u."


def write_cifar(folder, archive, ground=0):
    """Batch n has the label n, and its first image is 200 at channel 1, row 2, column 3."""
    (folder / archive.unpacked).mkdir(parents=True)
    for label, name in enumerate([*archive.train, archive.test]):
        pixels = np.full((2, 3072), ground, np.uint8)
        pixels[0, 1024 + 2 * 32 + 3] = 200
        (folder / archive.unpacked / name).write_bytes(
            python2_pickle(pixels, [label] * 2, archive.label_key)
        )
    shutil.make_archive(
        folder / archive.name.removesuffix(".tar.gz"), "gztar", folder, archive.unpacked
    )
    return replace(archive, md5=hashlib.md5((folder / archive.name).read_bytes()).hexdigest())


@pytest.mark.parametrize("archive", [cifar.CIFAR10, cifar.CIFAR100])
def test_cifar_downloaded_or_unpacked(tmp_path, server, archive):
    archive = write_cifar(tmp_path / "served", archive)
    for folder in ("empty", "served"):
        data = cifar.load(tmp_path / folder, archive, (server[0],))
        assert data.train.targets.tolist() == [n // 2 for n in range(2 * len(archive.train))]
        assert data.test.inputs.nonzero().tolist() == [[0, 1, 2, 3]]
        assert data.test.inputs.max() == 200
    assert len(server[1]) == 1


def test_a_cifar_file_can_hold_only_arrays(tmp_path):
    write_cifar(tmp_path, cifar.CIFAR100)
    (tmp_path / cifar.CIFAR100.unpacked / "test").write_bytes(pickle.dumps(Fraction(1, 2)))
    with pytest.raises(UsageError, match="not only arrays"):
        cifar.load(tmp_path, cifar.CIFAR100, ())


def test_a_truncated_cifar_archive(tmp_path):
    write_cifar(tmp_path, cifar.CIFAR10)
    shutil.rmtree(tmp_path / cifar.CIFAR10.unpacked)
    path = tmp_path / cifar.CIFAR10.name
    path.write_bytes(path.read_bytes()[:200])
    with pytest.raises(UsageError, match=r"tar\.gz cannot be read"):
        cifar.load(tmp_path, cifar.CIFAR10, ())


COLOURED = {"bloodmnist", "dermamnist", "pathmnist", "retinamnist"}


def write_medmnist(folder, name, count=40):
    """Every label in turn, and images that are 30 in the first channel and 90 in the others."""
    folder.mkdir(exist_ok=True)
    image = np.full((28, 28, 3), [30, 90, 90], np.uint8)
    images = np.stack([image if name in COLOURED else image[:, :, 0]] * count)
    labels = (np.arange(count) % len(medical.SETS[name]["labels"])).astype(np.uint8)[:, None]
    arrays = {
        f"{part}_{kind}": array
        for part in ("train", "val", "test")
        for kind, array in (("images", images), ("labels", labels))
    }
    np.savez(folder / f"{name}.npz", **arrays)
    return folder / f"{name}.npz"


def test_every_set_is_offered():
    assert len(medical.SETS) == 18
    assert set(medical.SETS) <= set(Composer().files.options("dataset"))


def test_medmnist_is_downloaded_and_reports_class_metrics(tmp_path, server, monkeypatch):
    path = write_medmnist(tmp_path / "served", "retinamnist")
    monkeypatch.setattr(medical, "URL", server[0] + "{}.npz")
    monkeypatch.setitem(
        medical.SETS["retinamnist"], "md5", hashlib.md5(path.read_bytes()).hexdigest()
    )
    folder = train(
        tmp_path / "out",
        QUICK,
        "dataset=retinamnist batch_size=10",
        [f"data_root={tmp_path / 'data'}"],
    )
    # All images are alike, so one of the five classes is always predicted.
    assert (result_of(folder)["test_balanced_accuracy"], result_of(folder)["test_auc"]) == (
        0.2,
        0.5,
    )
    assert "validation_auc" in metrics_of(folder)[0]


def test_volumes_and_larger_sizes_have_their_own_file_and_checksum(tmp_path, server, monkeypatch):
    volumes = np.arange(2 * 3**3, dtype=np.uint8).reshape(2, 3, 3, 3)  # the last axis is no colour
    kinds = {"images": volumes, "labels": np.array([[0], [1]], np.uint8)}
    arrays = {f"{x}_{kind}": y for x in ("train", "val", "test") for kind, y in kinds.items()}
    np.savez(path := tmp_path / "served" / "nodulemnist3d_64.npz", **arrays)
    monkeypatch.setattr(medical, "URL", server[0] + "{}.npz")
    md5 = hashlib.md5(path.read_bytes()).hexdigest()
    monkeypatch.setitem(medical.SETS["nodulemnist3d"], "md5_64", md5)
    request = DataRequest(tmp_path / "nodulemnist3d", 0)
    data = medical.load("nodulemnist3d", request, size=64)
    assert data.train.inputs.tolist() == volumes[:, None].tolist()
    assert data.class_names == ("benign", "malignant")
    with pytest.raises(UsageError, match="Choose 28 or 64"):
        medical.load("nodulemnist3d", request, size=128)


def test_the_mix_has_47_grey_classes(tmp_path):
    for name in medical.MIXED:
        write_medmnist(tmp_path / "medmnist", name)
    data = medical.medmnist_mix(DataRequest(tmp_path / "medmnist_mix", 0))
    assert (data.classes, data.shape) == (47, (1, 28, 28))
    assert data.train.targets.unique().tolist() == list(range(47))
    assert data.train.inputs[::40, 0, 0, 0].tolist() == [70, 70, 70, 30, 30, 30]
    assert data.class_names[9].startswith("bloodmnist: ")


def test_chest_x_rays_have_several_labels_at_once(tmp_path):
    """One finding shows in the image, and the other thirteen never occur."""
    labels = np.zeros((200, 14), np.uint8)
    labels[::2, 3] = 1
    images = np.full((200, 28, 28), 255, np.uint8) * labels[:, 3, None, None]
    arrays = {
        f"{part}_{kind}": array
        for part in ("train", "val", "test")
        for kind, array in (("images", images), ("labels", labels))
    }
    (tmp_path / "medmnist").mkdir()
    np.savez(tmp_path / "medmnist" / "chestmnist.npz", **arrays)
    options = "dataset=chestmnist batch_size=50 epochs=5 lr=1 epsilon=20"
    result = result_of(train(tmp_path / "out", QUICK, options, [f"data_root={tmp_path}"]))
    assert result["test_auc"] == 1
    assert result["test_accuracy"] > 0.5


def test_a_damaged_medmnist_file(tmp_path):
    path = write_medmnist(tmp_path / "octmnist", "octmnist")
    path.write_bytes(path.read_bytes()[:999])
    with pytest.raises(UsageError, match=r"octmnist\.npz cannot be read"):
        medical.load("octmnist", DataRequest(path.parent, 0))


def test_class_metrics_by_hand():
    positive = torch.tensor([0.1, 0.2, 0.6, 0.4, 0.9])
    scores, labels = (
        torch.stack([1 - positive, positive, 0 * positive], 1),
        torch.tensor([0, 0, 0, 1, 1]),
    )
    found = of_classes(scores, labels)
    assert {key: found[key] for key in ("balanced_accuracy", "auc")} == pytest.approx(
        {"balanced_accuracy": (2 / 3 + 1 / 2) / 2, "auc": 5 / 6}
    )
