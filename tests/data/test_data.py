import gzip
import hashlib
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpkfc.data import Data, Pixels, Split
from dpkfc.data.benchmarks import idx
from dpkfc.data.benchmarks.download import download
from dpkfc.data.public import PublicProbes
from dpkfc.errors import UsageError
from tests.commands import config_of, data_of, idx_bytes, write_idx

IMAGES = "train-images-idx3-ubyte"


@pytest.fixture
def publisher(tmp_path, server):
    """With a missing mirror and a good one. Also gives its files and its log."""
    files, (address, requests) = write_idx(tmp_path / "served" / "good"), server
    sums = {
        name.partition("-idx")[0]: hashlib.sha256(idx_bytes(tensor)).hexdigest()
        for name, tensor in files.items()
    }
    return idx.Publisher([f"{address}gone/", f"{address}good/"], sums), files, requests


def test_many_jobs_download_each_file_once(publisher, tmp_path):
    source, files, requests = publisher
    with ThreadPoolExecutor(6) as pool:
        loaded = list(pool.map(lambda _: idx.load(tmp_path / "data", source, Pixels()), range(6)))
    assert all(torch.equal(data.train.inputs[:, 0], files[IMAGES]) for data in loaded)
    assert sorted(path for path, code in requests if code == 200) == sorted(
        f"/good/{name}.gz" for name in files
    )


@pytest.mark.parametrize("content", [gzip.compress(b"other", mtime=0), b"\x1f\x8b\x08", b"<html>"])
def test_a_wrong_download_is_not_kept(publisher, tmp_path, content):
    (tmp_path / "served" / "good" / f"{IMAGES}.gz").write_bytes(content)
    with pytest.raises(UsageError, match=r"wrong checksum.*data_root"):
        idx.load(tmp_path / "data", publisher[0], Pixels())
    assert [path.name for path in (tmp_path / "data").iterdir() if path.suffix != ".lock"] == []


@pytest.mark.slow
def test_a_download_that_breaks_off_is_tried_again(tmp_path):
    lengths = [3, 7]

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Length", "7")
            self.end_headers()
            self.wfile.write(b"content"[: lengths.pop(0)])

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(
            target=lambda: [server.handle_request() for _ in "12"], daemon=True
        ).start()
        download(tmp_path / "file", [f"http://127.0.0.1:{server.server_port}/"], lambda _: True)
    assert (tmp_path / "file").read_bytes() == b"content"


def test_a_folder_that_cannot_be_made(publisher, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match=r"is missing.*data_root"):
        idx.load(tmp_path / "file" / "mnist", publisher[0], Pixels())


@pytest.mark.parametrize("spelling", [IMAGES, f"{IMAGES}.gz", "train-images.idx3-ubyte"])
def test_unpacked_files_are_used_as_they_are_and_nothing_is_written(publisher, tmp_path, spelling):
    folder = tmp_path / "data"
    files = write_idx(folder)
    (folder / f"{IMAGES}.gz").unlink()
    (folder / spelling).write_bytes(idx_bytes(files[IMAGES]))
    before = sorted(folder.iterdir())
    assert torch.equal(idx.load(folder, publisher[0], Pixels()).train.inputs[:, 0], files[IMAGES])
    assert sorted(folder.iterdir()) == before
    assert publisher[2] == []


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        (IMAGES, lambda content: content[:-9]),
        (IMAGES, lambda content: content[:99] + bytes(9) + content[108:]),
        (IMAGES, lambda content: b""),
        (IMAGES, lambda content: gzip.decompress(content)[:-1]),
        ("train-labels-idx1-ubyte", lambda content: idx_bytes(torch.zeros(5))),
        ("train-labels-idx1-ubyte", lambda content: idx_bytes(torch.full((300,), 10))),
    ],
)
def test_a_damaged_file_is_named_and_kept(publisher, tmp_path, name, damage):
    write_idx(tmp_path / "data")
    path = tmp_path / "data" / f"{name}.gz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(UsageError, match=f"{name}.gz cannot be read.*Delete it"):
        idx.load(path.parent, publisher[0], Pixels())
    assert path.exists()


@given(size=st.integers(1, 400), seed=st.integers(0, 99))
def test_a_further_row_moves_no_other_between_splits(size, seed):
    def held(count):
        rows = Split(torch.arange(count), torch.arange(count))
        kept, held_out = rows.hold_out(0.3, seed, "test")
        assert sorted([*kept.targets.tolist(), *held_out.targets.tolist()]) == list(range(count))
        return set(held_out.targets.tolist())

    assert held(size) == held(size + 50) & set(range(size))


def test_the_validation_split_follows_split_seed_and_not_seed():
    whole, one, same, other = (
        data_of(config_of(overrides))
        for overrides in (
            "",
            "validation=0.25",
            "validation=0.25 seed=3",
            "validation=0.25 split_seed=1",
        )
    )
    assert len(one.train) + len(one.validation) == len(whole.train)
    assert len(one.validation) == pytest.approx(0.25 * len(whole.train), rel=0.15)
    assert torch.equal(one.test.inputs, whole.test.inputs)
    assert one.fingerprint == same.fingerprint != other.fingerprint


@pytest.mark.parametrize(("classes", "labelled"), [(10, True), (3, False)])
def test_public_images_take_the_private_shape_and_scale(classes, labelled):
    red = torch.tensor([255, 0, 0], dtype=torch.uint8).view(1, 3, 1, 1).expand(4, 3, 20, 30)
    public, private = (
        Split(red, torch.ones(4).long()),
        Split(torch.zeros(1, 1, 8, 8), torch.zeros(1).long()),
    )
    source = PublicProbes(
        Data(public, public, classes, Pixels()), Data(private, private, 10, Pixels(16, 0.1, 2))
    )
    ((inputs, targets),) = source.draw(9, torch.Generator())
    torch.testing.assert_close(inputs, torch.full((4, 1, 8, 8), (1 / 3 - 0.1) / 2))
    assert (targets is not None) == labelled
