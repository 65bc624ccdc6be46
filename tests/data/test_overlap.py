import pytest

from dpkfc.errors import UsageError
from dpkfc.experiment.assembly.finding import find
from tests.commands import config_of

NOTES = "dataset=csv dataset.path=private.csv dataset.label=ill dataset.text=note public=csv"


@pytest.fixture(autouse=True)
def _notes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, numbers in (
        ("private", range(100)),
        ("some", range(90, 300)),
        ("none", range(100, 300)),
    ):
        rows = [f"case {n} has a long and dry cough,{n % 2}" for n in numbers] + 30 * [
            "all is well,0"
        ]
        (tmp_path / f"{name}.csv").write_text("\n".join(["note,ill", *rows]))
    (tmp_path / "link.csv").symlink_to("private.csv")


@pytest.mark.parametrize(
    "options",
    [
        f"{NOTES} public_options.text=summary",
        f"{NOTES} public_options.path=link.csv",
        f"{NOTES} public_options.path=none.csv public_options.test_path=./private.csv",
        "dataset=imdb public=imdb public_options.test_share=0.3",
        "dataset=hf dataset.source=lab/notes dataset.text=note public=hf public_options.text=title",
        "dataset=image_folder dataset.path=scans public=image_folder public_options.height=12",
        "dataset=image_folder dataset.path=ct public=image_folder public_options.path=ct/train",
        "dataset=medmnist_mix public=pathmnist",
    ],
)
def test_the_private_files_are_not_public_however_they_are_read(options):
    with pytest.raises(UsageError, match="is the private set itself"):
        find(config_of(options, "text.words=public"))


@pytest.mark.parametrize("use", ["text.words=public", "method=dp_kfac_public"])
@pytest.mark.parametrize(
    "files", ["path=some.csv", "path=none.csv public_options.test_path=some.csv"]
)
def test_a_few_private_texts_among_public_ones_are_noticed(use, files):
    with pytest.raises(UsageError, match="holds examples of the private set"):
        find(config_of(NOTES, use, f"public_options.{files}"))


def test_short_texts_may_be_in_both():
    assert find(config_of(NOTES, "text.words=public public_options.path=none.csv")).hashes.public
