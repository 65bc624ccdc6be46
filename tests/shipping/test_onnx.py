"""An export runs without dpkfc, by the code in its card, and gives what dpkfc does."""

import functools
import hashlib
import json
import re
import shlex
import sys
from pathlib import Path

import nibabel
import numpy as np
import pandas as pd
import pydicom
import pytest
import soundfile
import timm
import torch
from PIL import Image
from torch import nn

import dpkfc
from dpkfc import registry
from dpkfc.data import Pixels, Tokens
from dpkfc.data.schema import Schema
from dpkfc.data.source import Source
from dpkfc.data.tables.columns import Buckets, Categories, Columns, Range
from dpkfc.experiment.runs.checkpoint import WEIGHTS, save_weights
from dpkfc.options import Component
from dpkfc.shipping.folder import Manifest, Parts
from dpkfc.shipping.graph import description_of
from dpkfc.shipping.inputs import Reader
from dpkfc.shipping.model import Model
from dpkfc.shipping.recipes import recipe_of
from dpkfc.shipping.writing import require_exportable, write_export
from tests.commands import PLUGINS, QUICK, ROOT, run, train
from tests.tables import ROLES, patients, write_table

pytestmark = pytest.mark.xdist_group("onnx")  # the converter's import is slow
SHIPPED = Path("THIS_FOLDER")


class Drifting(nn.Linear):
    """Python's own state, which a trace takes for a constant."""

    calls = 0

    def forward(self, x):
        Drifting.calls += 1
        return super().forward(x) + Drifting.calls


class Eigenvalues(nn.Linear):
    def forward(self, x):
        return super().forward(torch.linalg.eigvalsh(x.diag_embed()))


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def schema_of(shape, objective="classification", classes=3, **more):
    rest = dict.fromkeys(("class_names", "target_range", "pixels", "tokens", "encoder"))
    return Schema(objective, classes, stored_shape=shape, **rest | more)


def parts_of(schema, **model):
    """A model with random weights, since some heads start at zero."""
    module = registry.models.build(Component(**model), schema.data())
    for parameter in (x for x in module.parameters() if not x.any()):
        nn.init.normal_(parameter, std=0.02)
    digest = save_weights(Path(), module.state_dict())
    manifest = Manifest(
        model=model, weights_sha256=digest, epsilon=None, delta=None, secure_noise=False
    )
    return Parts(manifest, schema, Path(WEIGHTS), f"The weights are {digest}.")


def ship(parts, form="onnx"):
    require_exportable(parts, SHIPPED, form)
    write_export(parts, SHIPPED, {"data": "nobody"}, form)
    return Model(parts)


def section(heading):
    return (SHIPPED / "README.md").read_text().split(f"## {heading}\n")[1].split("\n## ")[0]


def follow(heading, new=""):
    """Run the Python under a heading of the card, and return the names that it defines."""
    (code,) = re.findall(r"```python\n(.*?)```", section(heading), re.S)
    assert ("import dpkfc" in code) != heading.startswith("Without dpkfc")
    exec(code.replace("NEW_DATA", new), names := {})
    return names


def in_onnx(new):
    return follow("Without dpkfc, in ONNX", new)["predictions"]


def assert_has_no_path():
    places = [str(x).encode() for x in (ROOT, Path.cwd(), Path(torch.__file__).parent, '.py"')]
    files = [x.read_bytes() for x in SHIPPED.rglob("*") if x.is_file()]
    assert not [place for place in places if any(place in content for content in files)]


@pytest.mark.slow
def test_every_command_in_the_card_of_a_plugins_model_works(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    table = write_table(tmp_path / "t.csv", patients())
    plugin = [f"--config-dir={PLUGINS}", "model=scripted"]
    folder = train(tmp_path / "out", QUICK.replace("model=logreg", ""), ROLES, table, plugin)
    run("out", "task=export task.format=onnx", [f"task.model={folder}", f"task.output={SHIPPED}"])
    commands = re.findall("^dpkfc (task=.*)", section("How to use it"), re.M)
    assert len(commands) == 2
    for command in commands:
        assert "plugins.mine=my_parts" in command
        run("out", shlex.split(re.sub(r"\w+_DATA", "t.csv", command)))
    scores = pd.read_csv("scores.csv").filter(like="probability_")
    np.testing.assert_allclose(in_onnx("t.csv"), scores, atol=1e-6)
    names = follow("How to use it", "t.csv")
    np.testing.assert_allclose(names["predictions"], scores, atol=1e-6)
    assert "my_parts" in names
    assert_has_no_path()
    digest = hashlib.sha256((SHIPPED / "model.onnx").read_bytes()).hexdigest()
    assert json.loads((SHIPPED / "model.json").read_text())["onnx_sha256"] == digest


@pytest.mark.slow
@pytest.mark.parametrize("is_german", [False, True])
def test_a_table_is_read_as_dpkfc_reads_it(is_german):
    table = Columns(
        {
            "grosse_cm": Range(100, 200, blanks=(999.0,), quantiles=(150.0, 170.0)),
            "column_2nd_dose": Range(1e9, 1e9 + 1, reach=3),
            "seen": Range(18_000, 19_000, kind="dates"),
            "smokes": Categories(("no", "yes")),
            "ward": Categories(("na", "007", "1.5", "east wing", "2"), other=True),
            "town": Buckets(5),
        }
    )
    cells = {
        "Größe (cm)": ["171.5", "999", "", "N/A", "20", "-99.50", " 1e3", "True"],
        "2nd dose": ["1000000000.25", "1000000001.5", "0", "?", "1000000000", "2e9", "", "1"],
        "SEEN": ["2020-01-02", "2020-02-01T10:00", "", "1999-12-31", "2021-05-06 23:59"] * 2,
        "smokes": ["Y", "no.", "TRUE", "0", "", "maybe", "1.0", "null"],
        "ward": ["NA", "7", "1.50", " East  Wing", "mars", "", "2.0", "007"],
        "town": ["Ulm", "ULM ", "", "Köln", "12.0", "12", "nan", "Bonn"],
    }
    frame = pd.DataFrame({name: x[:8] for name, x in cells.items()})
    source = Source(missing=(*Source.missing, "-99.5"))
    schema = schema_of(table.shape, encoder=table, source=source, class_names=(*"abc",))
    if is_german:
        frame = frame.replace(r"(\d)\.(\d)", r"\1,\2", regex=True)
        frame.loc[0, "SEEN"] = "02/01/2020"
        source = Source(missing=(*Source.missing, "-99,5"), decimal="comma", day_first=True)
        schema = schema_of(
            table.shape, "regression", 1, encoder=table, source=source, target_range=(5, 25)
        )
    model = ship(parts_of(schema, name="logreg" if is_german else "additive"))
    frame.to_csv("new.csv", index=False, sep=";" if is_german else ",")
    wanted = model.predict("new.csv")[:, None] if is_german else model.predict_proba("new.csv")
    np.testing.assert_allclose(in_onnx("new.csv"), wanted, atol=1e-5)
    frame.assign(**{"Größe (cm)": "170 cm"}).to_csv("new.csv", index=False)
    with pytest.raises(ValueError, match="170 cm"):
        in_onnx("new.csv")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "channels", "top"),
    [
        ({"name": "cnn"}, 3, 255),
        ({"name": "tanh_cnn"}, 1, 16),
        ({"name": "tiny_vit", "layers": 1}, 3, 255),
        ({"name": "wavelet_linear", "upright": True}, 1, 255),
        ({"name": "timm", "source": "test_resnet", "pretrained": False, "side": 12}, 1, 255),
    ],
    ids=lambda x: x["name"] if isinstance(x, dict) else "",
)
def test_an_image_is_read_as_dpkfc_reads_it(model, channels, top):
    model = ship(parts_of(schema_of((channels, 16, 20), pixels=Pixels(top)), **model))
    draw = np.random.default_rng(0)
    for shape, kind in [((30, 11, 4), np.uint8), ((9, 25), np.uint16)]:
        Image.fromarray(draw.integers(np.iinfo(kind).max, size=shape, dtype=kind)).save("new.png")
        np.testing.assert_allclose(in_onnx("new.png"), model.predict_proba("new.png"), atol=1e-4)
    assert_has_no_path()


@pytest.mark.slow
def test_arrays_are_read_as_dpkfc_reads_them():
    schema = schema_of((2, 4, 5), "multilabel", source=Source(layout="channels_last"))
    model = ship(parts_of(schema, name="mlp", hidden=[8]))
    np.savez("new.npz", x=torch.randn(7, 4, 5, 2).double())
    np.testing.assert_allclose(in_onnx("new.npz"), model.predict_proba("new.npz"), atol=1e-6)


@pytest.mark.slow
def test_a_volume_gets_the_mask_that_dpkfc_gives():
    names = {"class_names": ("0", "1", "2"), "pixels": Pixels()}
    schema = schema_of((1, 5, 6, 7), "segmentation", **names)
    model = ship(parts_of(schema, name="unet", levels=2))
    np.savez("new.npz", x=torch.randint(256, (3, 5, 6, 7)).byte())
    np.testing.assert_allclose(
        found := in_onnx("new.npz"), model.predict_proba("new.npz"), atol=1e-5
    )
    command = re.search("^dpkfc (task=predict.*)", section("How to use it"), re.M)[1]
    run("out", command.replace("NEW_DATA", "new.npz").replace("MASKS", "masks.npz"))
    assert (np.load("masks.npz")["masks"] == found.argmax(1)).all()


def write_sound(draw):
    soundfile.write("new.wav", draw.uniform(-1, 1, (900, 2)), 11_025)
    return "new.wav"


def write_volume(draw):
    turned = np.diag([-1, 2, 1, 1.0])[[1, 0, 2, 3]]
    nibabel.save(nibabel.Nifti1Image(draw.normal(size=(9, 14, 5)), turned), "new.nii")
    return "new.nii"


def test_a_scans_mask_comes_back_on_its_own_grid():
    about = {"class_names": ("0", "1", "2"), "pixels": Pixels(), "source": Source(format="nifti")}
    ship(parts_of(schema_of((1, 5, 6, 7), "segmentation", **about), name="unet", levels=2))
    found = follow("Without dpkfc, in ONNX", new := write_volume(np.random.default_rng(0)))["mask"]
    run("out", f"task=predict task.model={SHIPPED} task.input={new} task.output=masks")
    wanted = nibabel.load("masks/new.nii.gz")
    assert len(np.unique(wanted.get_fdata())) > 1
    assert (found.get_fdata() == wanted.get_fdata()).all()
    assert (found.affine == wanted.affine).all()


def write_series(draw, count=3):
    Path("new").mkdir()
    for name, height in enumerate(draw.permutation(count)):
        part = pydicom.Dataset()
        part.set_pixel_data(draw.integers(900, size=(13, 7), dtype=np.uint16), "MONOCHROME1", 16)
        part.SOPClassUID, part.SeriesInstanceUID = pydicom.uid.CTImageStorage, "1.2"
        part.ImagePositionPatient = [0, 0, int(height)]
        part.ImageOrientationPatient = [1, 0, 0, 0, 1, 0]
        part.RescaleSlope, part.RescaleIntercept = 2, -1000
        part.save_as(f"new/{name}.dcm", enforce_file_format=True)
    return "new"


def write_signals(draw):
    np.savez("new.npz", x=draw.normal(size=(3, 10, 2)))
    return "new.npz"


@pytest.mark.parametrize(
    ("write", "shape", "source"),
    [
        (write_sound, (1, 500), Source(format="sound", rate=8000)),
        (write_sound, (2, 800), Source(format="sound", rate=8000, window=(-0.5, 0.7))),
        (write_volume, (1, 8, 8, 8), Source(format="nifti")),
        (write_series, (1, 4, 8, 8), Source(format="dicom", window=(-500, 500))),
        (functools.partial(write_series, count=1), (3, 8, 8), Source(format="dicom")),
        (write_signals, (2, 10), Source(layout="channels_last", any_axes=True)),
    ],
)
def test_scans_and_sounds_are_read_as_dpkfc_reads_them(write, shape, source):
    pixels = Pixels() if source.format in ("nifti", "dicom") else None
    recipe = recipe_of(schema := schema_of(shape, pixels=pixels, source=source))
    new = write(np.random.default_rng(0))
    code = "\n".join([*recipe.imports, recipe.code.replace("NEW_DATA", new)])
    exec(code, names := {"np": np, "about": description_of(schema, None)})
    found, wanted = torch.tensor(names["inputs"]), torch.tensor(Reader(schema).read(new).stored)
    torch.testing.assert_close(found, wanted)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "message"),
    [(Drifting, "logits differ from torch's"), (Eigenvalues, "cannot express this model .*eig")],
)
def test_a_conversion_that_fails_leaves_nothing(layer, message, monkeypatch, capfd):
    monkeypatch.setitem(registry.models._builders, "odd", lambda data: layer(4, data.classes))
    with pytest.raises(dpkfc.UsageError, match=message):
        ship(parts_of(schema_of((4,)), name="odd"))
    assert [x.name for x in Path().iterdir()] == [WEIGHTS]
    assert "Traceback" not in "".join(capfd.readouterr())


@pytest.mark.parametrize(
    ("name", "schema", "message"),
    [
        ("aim", schema_of((4,), "density"), "writes synthetic rows"),
        ("glm", schema_of((4,)), "is a posterior"),
        ("lm", schema_of((4,), "next_token", tokens=Tokens(9)), "reads texts"),
        ("mlp", schema_of((4,), is_complete=False), "data set's own code"),
        ("mlp", schema_of((4,)), "needs onnxscript, .*--extra onnx"),
    ],
)
def test_what_onnx_is_not_for_is_refused_at_once(name, schema, message, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    parts = parts_of(schema_of((4,)), name="logreg")
    parts.manifest.model["name"] = name
    with pytest.raises(dpkfc.UsageError, match=message):
        require_exportable(Parts(parts.manifest, schema, parts.weights, ""), SHIPPED, "onnx")


def test_a_card_offers_no_command_that_the_model_refuses():
    model = ship(parts_of(schema_of((4,), is_complete=False), name="logreg"), "auto")
    assert "task=predict" not in section("How to use it")
    torch.testing.assert_close(
        follow("How to use it")["model"].state_dict(), model.module.state_dict()
    )


def local_timm(architecture, **sizes):
    network = timm.create_model(architecture, **sizes)
    Path("secret_place").mkdir()
    timm.models._hub.save_config_for_hf(network, Path("secret_place/config.json"), None, sizes)
    return str(Path("secret_place").absolute())


@pytest.mark.parametrize(
    "source",
    [
        functools.partial(str, "timm/test_resnet"),
        functools.partial(local_timm, "deit_tiny_distilled_patch16_224", depth=1, img_size=32),
        functools.partial(
            local_timm, "crossvit_tiny_240", depth=[[1, 1, 0]], img_size=48, img_scale=[1, 1]
        ),
    ],
    ids=["one head", "two heads", "a head for each branch"],
)
def test_a_timm_model_keeps_timms_keys(source):
    schema, images = schema_of((1, 40, 40), pixels=Pixels()), torch.randint(256, (3, 1, 40, 40))
    side = 48 if "crossvit_tiny_240" in source.args else 32
    parts = parts_of(schema, name="timm", source=source(), pretrained=False, side=side)
    wanted = ship(parts, "auto").predict_proba(stored := images.byte().numpy())
    logits = follow("Without dpkfc, in timm")["logits_of"](images / 255)
    np.testing.assert_allclose(logits.detach().softmax(1), wanted, atol=1e-5)
    np.testing.assert_allclose(dpkfc.load(SHIPPED).predict_proba(stored), wanted, atol=1e-5)
    digest = hashlib.sha256((SHIPPED / WEIGHTS).read_bytes()).hexdigest()
    assert dpkfc.load(SHIPPED).statement == f"The weights are {digest}."
    assert_has_no_path()


@pytest.mark.slow
def test_a_head_that_timm_cannot_hold_keeps_our_keys(capsys):
    source = local_timm("volo_d1_224", img_size=32)  # it adds the maximum of a second head
    schema = schema_of((3, 32, 32), pixels=Pixels())
    model = ship(parts_of(schema, name="timm", source=source, pretrained=False, side=32), "auto")
    assert "keep dpkfc's keys" in capsys.readouterr().err
    assert "in timm" not in (SHIPPED / "README.md").read_text()
    torch.testing.assert_close(dpkfc.load(SHIPPED).module.state_dict(), model.module.state_dict())


def test_a_timm_export_of_the_first_format_still_opens():
    schema = schema_of((3, 8, 8), pixels=Pixels())
    parts = parts_of(schema, name="timm", source="test_resnet", pretrained=False, side=16)
    schema.save(Path())
    manifest = parts.manifest.model_dump(exclude={"timm", "onnx_sha256"})
    Path("model.json").write_text(json.dumps({"format_version": 1} | manifest))
    Path("privacy.md").touch()
    images = torch.randint(256, (2, 3, 8, 8)).byte().numpy()
    assert (dpkfc.load(".").predict_proba(images) == Model(parts).predict_proba(images)).all()
