"""Write DICOM, NIfTI and WAV files with the libraries that read them."""

import nibabel
import numpy as np
import pydicom
import soundfile
from PIL import Image


def placed(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def write_dicom(path, values, patient="p", mode="MONOCHROME2", **tags):
    content = pydicom.Dataset()
    content.SOPClassUID = pydicom.uid.CTImageStorage
    content.set_pixel_data(
        np.asarray(values, np.uint8 if mode == "RGB" else np.int16),
        mode,
        8 if mode == "RGB" else 16,
    )
    content.update({"PatientID": patient, "SeriesInstanceUID": "1.2"} | tags)
    content.save_as(placed(path), enforce_file_format=True)


def write_nifti(path, values, affine=None):
    affine = np.eye(4) if affine is None else affine
    nibabel.save(nibabel.Nifti1Image(np.asarray(values, np.float32), affine), placed(path))


def write_wav(path, values, rate=8000):
    soundfile.write(placed(path), values, rate, subtype="FLOAT")


def write_png(path, values):
    Image.fromarray(np.asarray(values, np.uint8)).save(placed(path))
