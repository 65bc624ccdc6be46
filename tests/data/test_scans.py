"""Folders of DICOM, NIfTI and WAV files, and arrays of signals and volumes."""

import gzip
from pathlib import Path

import nibabel
import numpy as np
import pytest
import soundfile
import torch

from dpkfc.data import DataRequest, Pixels
from dpkfc.data.images.arrays import npz
from dpkfc.data.images.folders import image_folder
from dpkfc.data.images.scans import eight_bits
from dpkfc.errors import UsageError
from tests.scans import placed, write_dicom, write_nifti, write_png, write_wav

pytestmark = pytest.mark.filterwarnings("ignore:.*one example or none")
RAMP = np.arange(6).reshape(2, 3) * 50
CUBE = np.arange(24).reshape(2, 3, 4) * 10


def read(root, **options):
    options = {"test_share": 0, "classes": ["a", "b"]} | options
    return image_folder(DataRequest(Path(), 0), path=str(root), **options)


def first(root, **options):
    return read(root, **options).train.inputs[0].numpy()


def test_a_slice_is_windowed_in_its_modalitys_units(tmp_path):
    write_dicom(tmp_path / "a" / "IM0001", RAMP, RescaleSlope=2, RescaleIntercept=-1000)
    write_dicom(tmp_path / "a" / "x.dcm", RAMP, mode="MONOCHROME1")
    size = {"height": 2, "width": 3}
    assert first(tmp_path, window=[-900, -645], **size).tolist() == [[[0, 0, 100], [200, 255, 255]]]
    assert (read(tmp_path, window=[0, 255], **size).train.inputs[1, 0].numpy() == 255 - RAMP).all()


def test_a_colour_slice_keeps_its_colour_or_turns_grey(tmp_path):
    write_dicom(tmp_path / "a" / "x.dcm", np.full((2, 2, 3), [30, 60, 120]), mode="RGB")
    assert first(tmp_path, window=[0, 255], channels=3)[:, 0, 0].tolist() == [30, 60, 120]
    assert first(tmp_path, window=[0, 255])[:, 0, 0].tolist() == [70]


@pytest.mark.parametrize(
    ("write", "suffix", "shape"),
    [(write_dicom, "dcm", (9, 7)), (write_nifti, "nii", (5, 6, 7)), (write_wav, "wav", (900,))],
)
def test_no_file_changes_another_and_each_sets_its_own_scale(tmp_path, write, suffix, shape):
    values = np.random.default_rng(0).integers(100, size=shape).astype(float)
    write(tmp_path / "a" / f"1.{suffix}", values)
    alone = first(tmp_path)
    write(tmp_path / "a" / f"2.{suffix}", 64 * values + 512)
    write(tmp_path / "b" / f"3.{suffix}", np.zeros([2 * size for size in shape]))
    found = read(tmp_path).train.inputs.numpy()
    assert (found[0] == alone).all()
    assert np.ptp(alone) > 1
    np.testing.assert_allclose(found[1].astype(float), alone, atol=1e-5 if suffix == "wav" else 1)
    assert not found[2].any()


def test_a_patients_slices_are_one_user_on_one_side(tmp_path):
    for n in range(60):
        write_dicom(tmp_path / "ab"[n % 2] / f"{n}.dcm", RAMP + n, patient=f"P{n // 3}")
    data = read(tmp_path, test_share=0.4)
    assert data.train.unit == "user"
    assert data.train.units + data.test.units == 20
    assert (len(data.train), len(data.test)) == (3 * data.train.units, 3 * data.test.units)
    assert read(tmp_path, unit="row").train.unit == "example"
    with pytest.raises(UsageError, match="a user is in both"):
        read(tmp_path, test_path=str(tmp_path))
    write_dicom(tmp_path / "a" / "nobody.dcm", RAMP, patient="")
    with pytest.raises(UsageError, match=r"nobody\.dcm has no PatientID.*dataset\.unit=row"):
        read(tmp_path)


def test_a_series_is_stacked_by_position_and_frames_are_a_volume(tmp_path):
    def write(name, place, **tags):
        axes = {"ImageOrientationPatient": [0, 1, 0, 0, 0, 1], "InstanceNumber": 9 - place}
        position = [place, 0, -place]  # the normal is the first axis
        write_dicom(tmp_path / name, CUBE[place], ImagePositionPatient=position, **axes, **tags)

    write("a/1.dcm", 1)
    write("a/2.dcm", 0)
    write("a/3.dcm", 0, SeriesInstanceUID="1.3")
    write_dicom(tmp_path / "b" / "frames.dcm", CUBE, patient="q")
    size = {"depth": 2, "height": 3, "width": 4, "window": [0, 255]}
    data = read(tmp_path, **size)
    assert data.train.inputs[:, 0].tolist() == np.stack([CUBE, CUBE[[0, 0]], CUBE]).tolist()
    assert data.train.units == 2
    with pytest.raises(UsageError, match=r"2 frames.*dataset\.depth"):
        read(tmp_path)
    write("a/4.dcm", 0)
    with pytest.raises(UsageError, match="same place in one series"):
        read(tmp_path, **size)
    across = {"ImageOrientationPatient": [1, 0, 0, 0, 1, 0], "ImagePositionPatient": [0, 0, 5]}
    write_dicom(tmp_path / "a" / "4.dcm", CUBE[0], **across)
    with pytest.raises(UsageError, match="not parallel"):
        read(tmp_path, **size)


def test_a_volume_is_turned_to_the_same_axes_however_it_is_stored(tmp_path):
    write_nifti(tmp_path / "a" / "1.nii", CUBE.T)
    turned = nibabel.load(tmp_path / "a" / "1.nii").as_reoriented([[1, -1], [2, 1], [0, -1]])
    nibabel.save(turned, tmp_path / "a" / "2.nii.gz")
    data = read(tmp_path, depth=2, height=3, width=4, window=[0, 255])
    assert data.train.inputs.tolist() == [[CUBE.tolist()]] * 2
    assert data.pixels == Pixels()


def test_a_volumes_fourth_axis_holds_channels(tmp_path):
    write_nifti(tmp_path / "a" / "1.nii", np.stack([CUBE, -8 * CUBE], -1))
    rising, falling = first(tmp_path, channels=2).astype(int)
    assert abs(rising + falling - 255).max() <= 1
    with pytest.raises(UsageError, match=r"2 channels.*dataset\.channels"):
        read(tmp_path)


def test_stretching_a_volume_agrees_with_torch_and_shrinking_smooths():
    shades = torch.rand(2, 3, 4, 5)
    expected = 255 * torch.nn.functional.interpolate(shades[None], (7, 8, 6), mode="trilinear")[0]
    assert abs(eight_bits(shades.numpy(), (2, 7, 8, 6)) - expected.numpy()).max() < 0.501
    stripes = np.float32(np.indices((1, 64, 2, 2))[1] % 4 == 0)
    assert (eight_bits(stripes, (1, 8, 2, 2))[:, 1:-1] == 64).all()


def test_a_sound_keeps_its_pitch_at_any_rate_and_is_padded_or_cut(tmp_path):
    def tone(rate, seconds):
        return 0.3 * np.sin(2 * np.pi * 440 * np.arange(round(rate * seconds)) / rate)

    write_wav(tmp_path / "a" / "long.wav", np.stack([0 * tone(44100, 1), tone(44100, 1)], 1), 44100)
    write_wav(tmp_path / "a" / "short.wav", tone(2000, 0.25) / 2, 2000)
    with pytest.warns(UserWarning, match=r"first 0\.5 s .* of 1 longer .*long\.wav$"):
        data = read(tmp_path, rate=4000, seconds=0.5, window=[-1, 1])
    assert (data.shape, data.pixels) == ((1, 2000), None)
    long, short = data.train.inputs[:, 0].numpy()
    expected = tone(4000, 0.5) / 2
    np.testing.assert_allclose(long[50:-50], expected[50:-50], atol=1e-3)
    np.testing.assert_allclose(short[50:950], expected[50:950], atol=1e-3)
    assert not short[1000:].any()
    with pytest.raises(UsageError, match=r"short\.wav has 1 channels"):
        read(tmp_path, channels=2)


def test_flac_is_read_as_wav_is(tmp_path):
    values = np.random.default_rng(0).integers(-9000, 9000, 500, np.int16)
    for name in ("1.flac", "2.WAV"):
        soundfile.write(placed(tmp_path / "a" / name), values, 8000)
    found = read(tmp_path, window=[-1, 1]).train.inputs[:, 0, :500]
    np.testing.assert_allclose(found, [values / 2**15] * 2, atol=1e-6)


def test_one_file_cannot_decide_the_format_of_a_folder(tmp_path):
    write_dicom(tmp_path / "a" / "1.dcm", RAMP)
    write_png(tmp_path / "b" / "preview.png", RAMP)
    with pytest.raises(UsageError, match=r"dataset\.format=picture or dicom"):
        read(tmp_path)
    with pytest.warns(UserWarning, match=r"not read.*preview\.png"):
        assert len(read(tmp_path, format="dicom").train) == 1


@pytest.mark.parametrize("name", ["x.dcm", "x.nii", "x.nii.gz", "x.wav"])
def test_a_damaged_file_is_named(tmp_path, name):
    placed(tmp_path / "a" / name).write_bytes(bytes(500))
    with pytest.raises(UsageError, match=f"{name} cannot be read"):
        read(tmp_path)


def test_bad_volumes_and_options_are_refused(tmp_path):
    write_nifti(path := tmp_path / "a" / "1.nii.gz", np.where(CUBE == 10, np.nan, CUBE))
    for options, message in [
        ({}, "not finite"),
        ({"rate": 8000}, "dataset.rate does not apply to nifti"),
        ({"window": [1, 1]}, "LOW below HIGH"),
        ({"depth": 10**4}, "limit of"),
    ]:
        with pytest.raises(UsageError, match=message):
            read(tmp_path, **options)
    (header := nibabel.Nifti1Header()).set_data_shape((30_000,) * 3)
    path.write_bytes(gzip.compress(header.binaryblock + bytes(4)))
    with pytest.raises(UsageError, match=r"limit of .* values a scan"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("shape", "dtype", "layout"),
    [
        ((2, 9), np.float32, "channels_last"),
        ((2, 5, 6, 7), np.float32, "channels_last"),
        ((2, 5, 6, 7), np.uint8, None),
    ],
)
def test_arrays_of_signals_and_volumes_get_their_channels_first(tmp_path, shape, dtype, layout):
    x = np.random.default_rng(0).integers(256, size=(4, *shape)).astype(dtype)
    np.savez(path := tmp_path / "a.npz", x=np.moveaxis(x, 1, -1), y=[0, 1, 0, 1])
    data = npz(DataRequest(Path(), 0), path=str(path), layout=layout, test_share=0)
    assert data.train.inputs.tolist() == x.tolist()
    assert data.pixels == (Pixels() if dtype == np.uint8 else None)
