"""Masks as arrays and in folders."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dpkfc.data import DataRequest
from dpkfc.data.images.arrays import npz
from dpkfc.data.images.folders import image_folder
from dpkfc.errors import UsageError
from tests.scans import write_dicom, write_nifti, write_png

MASK = np.array([[0, 0, 7], [0, 255, 7]])
OPTIONS = {"objective": "segmentation", "test_share": 0}


def of_arrays(home, x, y, **options):
    np.savez(home / "a.npz", images=x, masks=y)
    return npz(DataRequest(Path(), 0), path=str(home / "a.npz"), **OPTIONS | options)


def of_folder(root, **options):
    return image_folder(DataRequest(Path(), 0), path=str(root), **OPTIONS | options)


def test_no_class_is_taken_from_the_masks(tmp_path):
    x, y = np.zeros((1, 2, 3)), MASK[None]
    with pytest.warns(UserWarning, match="7, 255 are one foreground"):
        data = of_arrays(tmp_path, x, y)
    assert (data.class_names, data.labels_unprotected) == (("background", "foreground"), False)
    assert data.train.targets.tolist() == [[[0, 0, 1], [0, 1, 1]]]
    with pytest.warns(UserWarning, match="are background: 255"):
        data = of_arrays(tmp_path, x, y, classes=[0, 300, 7])
    assert (data.classes, data.train.targets.tolist()) == (3, [[[0, 0, 2], [0, 0, 2]]])


@pytest.mark.parametrize(
    ("x", "y", "shape"),
    [
        ((5, 6), (5, 6), (1, 5, 6)),
        ((5, 6, 3), (5, 6, 1), (3, 5, 6)),
        ((3, 5, 6), (3, 5, 6), (1, 3, 5, 6)),
        ((2, 7, 5, 6), (1, 7, 5, 6), (2, 7, 5, 6)),
    ],
)
def test_the_masks_show_which_axes_are_space(tmp_path, x, y, shape):
    masks = np.random.default_rng(0).random((2, *y)) > 0.5
    data = of_arrays(tmp_path, np.zeros((2, *x), np.uint8), masks)
    assert data.shape == shape
    assert data.train.targets.tolist() == masks.reshape(2, *shape[1:]).tolist()


@pytest.mark.parametrize(
    ("y", "classes", "message"),
    [
        (MASK.T, None, "one label"),
        (MASK / 2, None, "no whole numbers"),
        (0 * MASK, None, "all background"),
        (MASK + 1, None, "all foreground"),
        (MASK, ["skin", "mole"], "background first"),
        (MASK, [0, 7, 7], "different labels"),
    ],
)
def test_bad_masks_are_refused(tmp_path, y, classes, message):
    with pytest.raises(UsageError, match=message):
        of_arrays(tmp_path, np.zeros((1, 2, 3)), y[None], classes=classes)


def test_removing_a_mask_moves_no_other_of_the_same_image(tmp_path):
    x, y = np.zeros((30, 5, 6)), np.eye(30).reshape(30, 5, 6)

    def held(start):
        test = of_arrays(tmp_path, x[start:], y[start:], test_share=0.5).test
        return {*test.targets.flatten(1).argmax(1).tolist()}

    assert held(1) == held(0) - {0}


def test_the_ledger_knows_images_under_any_label(tmp_path):
    x = np.random.default_rng(0).random((4, 5, 6))
    np.savez(path := tmp_path / "b.npz", x=x, y=[0, 1, 0, 1])
    labelled = npz(DataRequest(Path(), 0), path=str(path), test_share=0)
    assert (
        of_arrays(tmp_path, x, x > 0.5).marks[0].hashes.tolist()
        == labelled.marks[0].hashes.tolist()
    )


def test_a_slice_finds_its_mask_by_path_and_keeps_its_patient(tmp_path):
    for name, mask in (("p/1.2.3", MASK), ("p/1.2.4.dcm", MASK[::-1]), ("q/1.2.3", 0 * MASK)):
        write_dicom(tmp_path / "images" / name, mask, patient=name[0])
        write_png(tmp_path / "masks" / f"{name.removesuffix('.dcm')}.png", mask)
    data = of_folder(tmp_path, height=4, width=6, classes=[0, 7, 255])
    places = np.kron([[0, 0, 1], [0, 2, 1]], np.ones((2, 2), int))
    assert data.train.targets.tolist() == np.stack([places, places[::-1], 0 * places]).tolist()
    assert data.train.units == 2
    with pytest.raises(UsageError, match="Convert a series"):
        of_folder(tmp_path, depth=4)


def test_faults_of_a_folder_are_named(tmp_path):
    write_png(tmp_path / "images" / "1.png", MASK)
    with pytest.raises(UsageError, match="folders images and masks"):
        of_folder(tmp_path)
    write_png(tmp_path / "masks" / "2.png", MASK)
    with pytest.raises(UsageError, match=r"1\.png has no mask"):
        of_folder(tmp_path)
    with pytest.raises(UsageError, match=r"dataset\.objective=segmentation"):
        of_folder(tmp_path, objective="classification")
    for image, form, message in [
        (Image.new("L", (2, 3)), "PNG", r"size \(3, 2\)"),
        (Image.new("RGB", (3, 2), "red"), "PNG", "in colour"),
        (Image.new("L", (3, 2)), "JPEG", "is a JPEG"),
    ]:
        image.save(tmp_path / "masks" / "1.png", form)
        with pytest.raises(UsageError, match=message):
            of_folder(tmp_path)


def test_a_volumes_mask_must_lie_on_its_grid(tmp_path):
    mask = np.arange(24).reshape(2, 3, 4) % 5 == 0
    write_nifti(tmp_path / "imagesTr" / "1.nii.gz", mask)
    mirrored = np.array([[-1, 0, 0, 1], [0, 1, 0, 0], [0, 0, 1, 0], [0, 0, 0, 1.0]])
    write_nifti(tmp_path / "labelsTr" / "1.nii", mask[::-1], mirrored)
    rows = of_folder(tmp_path, depth=4, height=3, width=2).train
    assert rows.targets.tolist() == (rows.inputs[:, 0] // 255).tolist() == [mask.T.tolist()]
    write_nifti(tmp_path / "labelsTr" / "1.nii", mask, np.diag([2, 1, 1, 1.0]))
    with pytest.raises(UsageError, match="another size or affine"):
        of_folder(tmp_path)
