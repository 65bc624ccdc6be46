import zipfile
from pathlib import Path

import numpy as np
import pytest

from dpkfc.data import DataRequest, Pixels, storage
from dpkfc.data.images.arrays import npz
from dpkfc.errors import UsageError
from tests.commands import QUICK, result_of, train

X, Y = np.arange(12.0).reshape(4, 3), np.array([1, 0, 0, 1])
IMAGES = np.random.default_rng(0).integers(256, size=(4, 3, 5, 6), dtype=np.uint8)


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "_CHUNK", 6)  # so that every array comes in several pieces

    def read(content, **options):
        np.savez_compressed(path := tmp_path / "a.npz", **content)
        options = {"test_path": str(path)} | options
        return npz(DataRequest(Path(), 0), path=str(path), **options)

    return read


@pytest.mark.parametrize(
    "names",
    [
        "X_train y_train X_test y_test",
        "train_images train_labels test_images test_labels",
        "a b c d",
    ],
)
def test_the_file_has_its_own_test_set(read, names):
    content = dict(zip(names.split(), (X, Y, -X[:1], Y[:1]), strict=True)) | {"val_images": X}
    with pytest.warns(UserWarning, match="did not read val_images$"):
        data = read(content, test_path=None, arrays=names.split() if "a" in content else [])
    assert (data.train.inputs.tolist(), data.pixels) == (X.tolist(), None)
    assert (data.test.inputs.tolist(), data.test.targets.tolist()) == ([[0, -1, -2]], [1])


@pytest.mark.parametrize("x", [np.asfortranarray(X), X.astype(">f2"), X.astype(np.uint8)])
def test_features_are_used_as_they_are(read, x):
    data = read({"x": x, "y": Y})
    assert data.prepare(data.train.inputs).tolist() == X.tolist()


@pytest.mark.parametrize(
    ("y", "names"),
    [
        (Y[:, None].astype(float), ("0", "1")),
        (np.eye(2)[Y], ("0", "1")),
        (2 * Y - 1, ("-1", "1")),
        (8 * Y + 2, ("2", "10")),
        (np.array([b"Yes", b"no ", b"NO", b"yes"]), ("no", "yes")),
    ],
)
def test_labels(read, y, names):
    data = read({"x": X, "y": y})
    assert (data.train.targets.tolist(), data.class_names) == (Y.tolist(), names)


@pytest.mark.parametrize(
    ("x", "layout", "expected"),
    [
        (IMAGES, None, IMAGES),
        (IMAGES.transpose(0, 2, 3, 1), None, IMAGES),
        (IMAGES[:, 0], None, IMAGES[:, :1]),
        (IMAGES[:, :, :3].transpose(0, 2, 3, 1), "channels_last", IMAGES[:, :, :3]),
    ],
)
def test_images_become_channels_first(read, x, layout, expected):
    data = read({"images": x, "labels": Y}, layout=layout)
    assert (data.train.inputs.tolist(), data.pixels) == (expected.tolist(), Pixels())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"x": np.where(X == 10, np.nan, X), "y": Y}, r"x\[3, 1\] is nan"),
        ({"x": X * 1e100, "y": Y}, r"x\[0, 1\] is 1e\+100"),
        ({"x": X, "y": Y / 2}, r"y\[0\] is 0.5"),
        ({"x": X, "y": np.ones((4, 2))}, r"y\[0\] is neither"),
        ({"x": X, "y": Y.astype(object)}, "nothing is unpickled"),
        ({"x": X, "y": Y[:3]}, "x has 4 rows, and y 3"),
        ({"x": X[:0], "y": Y[:0]}, "no examples"),
        ({"x": IMAGES[..., :3], "y": Y}, "dataset.layout"),
        ({"p": X, "q": Y}, "holds p, q. .*dataset.arrays"),
    ],
)
def test_bad_input_names_its_cause(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content)


@pytest.mark.parametrize(("rows", "message"), [(10**12, "limit of"), (5, "x is damaged")])
def test_a_header_without_its_rows_is_refused(tmp_path, rows, message):
    with zipfile.ZipFile(path := tmp_path / "a.npz", "w") as archive:
        for name in ("x.npy", "y.npy"):
            with archive.open(name, "w") as member:
                header = {"descr": "<f4", "fortran_order": False, "shape": (rows,)}
                np.lib.format.write_array_header_1_0(member, header)
    with pytest.raises(UsageError, match=message):
        npz(DataRequest(Path(), 0), path=str(path))


def test_training_from_the_command_line(tmp_path):
    y = np.arange(400) % 2
    np.savez(tmp_path / "a.npz", np.random.default_rng(0).normal(4 * y - 2, size=(5, 400)).T, y)
    arguments = "dataset=npz epochs=10 epsilon=8", [f"dataset.path={tmp_path}/a.npz"]
    result = result_of(train(tmp_path / "runs", QUICK, *arguments))
    assert result["secure_noise"]
    assert result["test_accuracy"] > 0.9
