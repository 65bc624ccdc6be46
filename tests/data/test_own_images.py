from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dpkfc.data import DataRequest, Pixels
from dpkfc.data.images.folders import image_folder
from dpkfc.errors import UsageError
from tests.commands import QUICK, result_of, train

pytestmark = pytest.mark.filterwarnings("ignore:.*one example or none")


def save(path, image=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (image or Image.new("L", (4, 4))).save(path, **options)


def read(root, **options):
    options = {"height": 2, "width": 4, "test_path": str(root)} | options
    return image_folder(DataRequest(Path(), 0), path=str(root), **options)


@pytest.fixture
def root(tmp_path):
    save(tmp_path / "z" / "0.png")
    return tmp_path


def palette():
    image = Image.new("P", (3, 3), 1)
    image.putpalette([0, 0, 0, 10, 20, 30])
    return image


@pytest.mark.parametrize(
    ("name", "image", "options", "colour"),
    [
        ("large.BMP", Image.new("RGB", (50, 9), (10, 20, 30)), {}, [10, 20, 30]),
        ("grey.png", Image.new("RGB", (1, 1), (255, 0, 0)), {"channels": 1}, [76]),
        ("palette.gif", palette(), {}, [10, 20, 30]),
        ("alpha.png", Image.new("RGBA", (5, 5), (0, 0, 255, 51)), {}, [204, 204, 255]),
        ("cmyk.tif", Image.new("CMYK", (5, 5), (255, 0, 0, 0)), {}, [0, 255, 255]),
        ("bits.png", Image.new("1", (5, 5), 1), {}, [255] * 3),
        ("16.png", Image.fromarray(np.full((5, 5), 25700, np.uint16)), {}, [100] * 3),
        ("12.tif", Image.fromarray(np.full((5, 5), 819, np.uint16)), {"white": 4095}, [51] * 3),
        ("float.tif", Image.new("F", (5, 5), 0.2), {"white": 1}, [51] * 3),
    ],
)
def test_every_mode_and_size_gives_its_colour(root, name, image, options, colour):
    save(root / "a" / name, image)
    data = read(root, **options)
    assert (data.shape, data.pixels) == ((len(colour), 2, 4), Pixels())
    assert data.train.inputs[0].flatten(1).T.tolist() == [colour] * 8


@pytest.mark.parametrize("name", ["0.png", "0.tif"])
def test_a_photograph_is_turned_upright(root, name):
    upright = np.arange(8, dtype=np.uint8).reshape(2, 4)
    exif = Image.Exif()
    exif[0x0112] = 6
    save(root / "a" / name, Image.fromarray(np.rot90(upright)), exif=exif)
    assert read(root, channels=1).train.inputs[0, 0].tolist() == upright.tolist()


def test_own_splits_share_their_classes_and_strays_are_reported(tmp_path):
    for name in ("Train/Cat/1", "Train/dog/deep/1", "Train/dog/2", "test/DOG/1", "val/cat/1"):
        save(tmp_path / f"{name}.png")
    for stray in ("._1.png", "notes.txt"):
        (tmp_path / "Train" / "Cat" / stray).write_text("no image")
    with pytest.warns(UserWarning, match=r"val, .*\._1\.png, .*notes\.txt"):
        data = read(tmp_path, test_path=None)
    assert data.class_names == ("cat", "dog")
    assert (data.train.targets.tolist(), data.test.targets.tolist()) == ([0, 1, 1], [1])


def test_splits_under_other_names_and_inside_a_wrapping_folder(tmp_path):
    for name in ("Training/cat", "Training/dog", "Testing/dog"):
        save(tmp_path / "pets" / name / "1.png")
    data = read(tmp_path, test_path=None)
    assert (data.class_names, data.test.targets.tolist()) == (("cat", "dog"), [1])


def test_a_folder_that_was_unzipped_inside_itself_is_no_class(tmp_path):
    for name in ("cat", "dog", "pets/cat", "pets/dog"):
        save(tmp_path / name / "1.png")
    with pytest.raises(UsageError, match="pets holds class folders itself"):
        read(tmp_path)


def test_twelve_bits_in_sixteen_get_a_hint(root):
    save(root / "a" / "0.png", Image.fromarray(np.full((5, 5), 4000, np.uint16)))
    with pytest.warns(UserWarning, match="dataset.white"):
        read(root)


def test_a_class_may_be_called_train(root):
    save(root / "train" / "0.png")
    assert read(root).class_names == ("train", "z")


def test_bad_input_is_named(root):
    with pytest.raises(UsageError, match="no images in class folders"):
        read(root / "z")
    with pytest.raises(UsageError, match="limit"):
        read(root, height=10**5, width=10**5)
    file = root / "z" / "bad.tif"
    save(file, Image.new("F", (2, 2)))
    with pytest.raises(UsageError, match=r"bad\.tif .*dataset\.white"):
        read(root)
    save(file, save_all=True, append_images=[Image.new("L", (4, 4))])
    with pytest.raises(UsageError, match=r"bad\.tif .*several frames"):
        read(root)
    save(file, Image.effect_noise((64, 64), 50), format="JPEG")
    file.write_bytes(file.read_bytes()[:-500])
    with pytest.raises(UsageError, match=r"bad\.tif .*truncated"):
        read(root)


def test_training_from_the_command_line(tmp_path):
    for index in range(200):
        name, shade = ("dark", index // 4) if index % 2 else ("light", 255 - index // 4)
        save(tmp_path / "images" / name / f"{index}.png", Image.new("L", (9, 7), shade))
    folder = train(
        tmp_path / "runs",
        QUICK,
        "dataset=image_folder dataset.height=8 dataset.width=8 epochs=10 batch_size=128 epsilon=8",
        [f"dataset.path={tmp_path}/images"],
    )
    assert result_of(folder)["secure_noise"]
    assert result_of(folder)["test_accuracy"] > 0.9
