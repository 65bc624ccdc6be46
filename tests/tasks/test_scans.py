"""From sounds, volumes and masks in files, through a release, to predictions."""

import csv
import shutil

import nibabel
import numpy as np
import pytest
from PIL import Image

import dpkfc
from dpkfc.errors import UsageError
from tests.commands import config_of, data_of, result_of, run, train
from tests.scans import write_dicom, write_nifti, write_png, write_wav

SHORT = "privacy.accountant=rdp wandb.mode=disabled kfac.probes=16 epsilon=8 eval_epochs=100"
MASKS = "dataset.objective=segmentation"


def predict(folder, source, output):
    paths = [f"task.model={folder}", f"task.input={source}", f"task.output={output}"]
    run(output.parent, "task=predict", paths)
    return output


def refusal(capsys, *arguments):
    with pytest.raises(SystemExit):
        predict(*arguments)
    return capsys.readouterr().err


def blob(draw, shape):
    mask = np.zeros(shape, np.uint8)
    mask[tuple(slice(x := draw.integers(size - 3), x + 4) for size in shape)] = 1
    return 100 * mask + draw.integers(30, size=shape), mask


def test_sounds_are_learnt_and_predicted(tmp_path):
    draw = np.random.default_rng(0)
    for n in range(160):
        name, pitch = [("low", 0.2), ("high", 1.5)][n % 2]
        write_wav(
            tmp_path / "calls" / name / f"{n}.wav", np.sin(pitch * np.arange(64) + draw.random())
        )
    options = "dataset=image_folder model=cnn dataset.seconds=0.008 dataset.classes=[low,high]"
    folder = train(tmp_path / "out", SHORT, options, "steps=15", [f"dataset.path={tmp_path}/calls"])
    with predict(folder, tmp_path / "calls", tmp_path / "scores.csv").open() as file:
        right = [x["file"].startswith(x["prediction"]) for x in csv.DictReader(file)]
    assert len(right) == 160
    assert np.mean(right) > 0.9


def test_masks_of_arrays_are_learnt_shared_and_predicted(tmp_path, capsys):
    draw = np.random.default_rng(0)
    x, y = map(np.stack, zip(*(blob(draw, (8, 8)) for _ in range(900)), strict=True))
    np.savez(path := tmp_path / "a.npz", x=x[:300] / 100, y=5 * y[:300])
    np.savez(held := tmp_path / "b.npz", x=x[300:] / 100, y=5 * y[300:])
    options = "dataset=npz dataset.classes=[0,5] model.levels=2 batch_size=40 steps=20"
    paths = [f"dataset.path={path}", f"dataset.test_path={held}"]
    result = result_of(folder := train(tmp_path / "out", SHORT, MASKS, options, paths))
    assert (result["model"], result["secure_noise"]) == ("unet", True)
    assert result["test_dice"] > 0.8 > 0.6 > result["test_constant_dice"]
    assert result["noisy_scores"]["dice"]["value"] == pytest.approx(result["test_dice"], abs=0.05)
    assert dpkfc.load(folder).evaluate(held)["dice"] == pytest.approx(result["test_dice"], abs=1e-3)
    masks = np.load(predict(folder, held, tmp_path / "masks.npz"))["masks"]
    assert (masks == 5 * y[300:]).mean() > 0.9
    assert "End its name in .npz" in refusal(capsys, folder, held, tmp_path / "scores.csv")
    assert "would replace the input" in refusal(capsys, folder, held, held)


def test_a_volumes_mask_is_written_on_the_grid_of_its_file(tmp_path, capsys):
    draw, root = np.random.default_rng(0), tmp_path / "scans"
    for n in range(12):
        for name, values in zip(("images", "masks"), blob(draw, (5, 6, 7)), strict=True):
            write_nifti(root / name / f"{n}.nii", values)
    options = "dataset=image_folder dataset.depth=4 dataset.height=4 dataset.width=4 model.levels=2"
    plain = "method=nonprivate release=false steps=15 batch_size=8 lr=0.1 dataset.test_share=0"
    folder = train(tmp_path / "out", SHORT, MASKS, options, plain, [f"dataset.path={root}"])
    turn = [[1, -1], [2, 1], [0, -1]]
    turned = nibabel.load(root / "images" / "0.nii").as_reoriented(turn)
    nibabel.save(turned, root / "images" / "turned.nii.gz")
    output = predict(folder, root / "images", tmp_path / "found")
    found, other = (nibabel.load(output / f"{name}.nii.gz") for name in ("0", "turned"))
    assert (found.get_fdata() == nibabel.load(root / "masks" / "0.nii").get_fdata()).mean() > 0.8
    assert (other.get_fdata() == found.as_reoriented(turn).get_fdata()).all()
    assert (other.affine == turned.affine).all()
    assert "new or empty folder" in refusal(capsys, folder, root / "images", root / "masks")


def test_slices_are_released_by_patient_and_get_masks_of_their_own_size(tmp_path):
    draw, root = np.random.default_rng(0), tmp_path / "scans"
    for n in range(40):
        values, mask = blob(draw, (9, 11))
        write_dicom(root / "images" / f"p{n // 2}" / f"{n}.dcm", values, patient=f"p{n // 2}")
        write_png(root / "masks" / f"p{n // 2}" / f"{n}.png", 255 * mask)
    options = "dataset=image_folder dataset.height=6 dataset.width=6 model.levels=2 fast=true"
    folder = train(tmp_path / "out", SHORT, MASKS, options, [f"dataset.path={root}"])
    assert result_of(folder)["unit"] == "user"
    assert "one user, with all of their rows" in (folder / "privacy.md").read_text()
    shutil.rmtree(root / "masks")
    predict(folder, root / "images", root / "masks")
    with Image.open(root / "masks" / "p3" / "7.png") as mask:
        assert mask.size == (11, 9)
        assert {*np.unique(mask)} <= {0, 255}
    assert dpkfc.load(folder).evaluate(root)["dice"] > 0.9  # against its own masks
    for extra in ("augment.views=2", "sites.role=site"):
        with pytest.raises(UsageError, match="masks"):
            data_of(config_of(MASKS, options, extra, [f"dataset.path={root}"]))


@pytest.mark.parametrize(
    ("options", "shape"),
    [
        ("model=cnn", (3, 32, 32)),
        ("model=timm model.source=timm/test_resnet", (3, 160, 160)),
        ("model=timm model.side=48 dataset.width=20", (3, 48, 20)),
        ("model=timm model.sets_size=false", (3, 32, 32)),
    ],
)
def test_a_backbone_sets_the_size_of_a_folders_images(tmp_path, options, shape):
    for n in range(4):
        write_png(tmp_path / "ab"[n % 2] / f"{n}.png", np.full((3, 3), n))
    reader = "dataset=image_folder dataset.test_share=0", [f"dataset.path={tmp_path}"]
    assert data_of(config_of(*reader, options)).shape == shape
