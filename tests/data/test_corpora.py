import hashlib
import io
import json
import re
import sys
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from PIL import Image

from dpkfc.data.spelling import bucket
from dpkfc.data.texts.words import BagOfWords
from dpkfc.errors import UsageError
from tests import standins
from tests.commands import QUICK, config_of, data_of, finish, folders, result_of, start

WORDS = BagOfWords(10_000)


def load(root, *parts):
    return data_of(config_of("model=logreg", [f"data_root={root}"], *parts))


def assert_holds(split, rows):
    """`rows` are (segments, label)."""
    segments, labels = zip(*rows, strict=True)
    assert split.targets.tolist() == list(labels)
    assert torch.equal(split.inputs, torch.from_numpy(WORDS.encode(segments)))


@pytest.mark.parametrize("unpacked", [False, True])
def test_imdb_has_only_the_labelled_reviews(tmp_path, unpacked):
    standins.write_imdb(tmp_path / "imdb", count=4)
    if unpacked:
        with tarfile.open(path := tmp_path / "imdb" / "aclImdb_v1.tar.gz") as archive:
            archive.extractall(path.parent, filter="data")
        path.unlink()
    data = load(tmp_path, "dataset=imdb")
    for seed, split in enumerate((data.train, data.test)):
        rows = [([text], label) for text, label in standins.reviews(4, seed)]
        assert_holds(split, rows[::2] + rows[1::2])


def test_sst2_tests_on_dev_and_reads_quotes_as_text(tmp_path):
    standins.write_sst2(tmp_path / "sst2", count=6)
    rows = [([f"{text} so"], label) for text, label in standins.reviews(6, 3)]
    assert_holds(load(tmp_path, "dataset=sst2").test, rows)


def test_qnli_has_pairs(tmp_path):
    (tmp_path / "qnli").mkdir()
    rows = 2 * "0\twho?\tshe\tnot_entailment\n1\twhy?\tso\tentailment\n"
    for name in ("train.tsv", "dev.tsv"):
        (tmp_path / "qnli" / name).write_text(f"index\tquestion\tsentence\tlabel\n{rows}")
    assert_holds(
        load(tmp_path, "dataset=qnli").train, 2 * [(["who", "she"], 1), (["why", "so"], 0)]
    )


def test_ag_news_counts_classes_from_zero(tmp_path):
    standins.write_ag_news(tmp_path / "ag_news", count=8)
    rows = [(["news today", text], n % 4) for n, (text, _) in enumerate(standins.reviews(8, 4))]
    assert_holds(load(tmp_path, "dataset=ag_news").train, rows)


def test_stackoverflow_has_one_row_a_query(tmp_path):
    standins.write_stackoverflow(tmp_path / "stackoverflow", count=18)
    data = load(tmp_path, "dataset=stackoverflow dataset.rows=6")
    labelled = [(text, bucket(text, 2)) for text, _ in standins.reviews(6, 6)]
    rows = [([text, ("bad", "good")[label]], label) for text, label in labelled]
    assert_holds(data.train, rows)
    assert len(data.test) == 18


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("sst2", "train.tsv", b"text\tlabel\nfine\t1\n"),
        ("sst2", "train.tsv", b"sentence\tlabel\nfine\t2\n"),
        ("sst2", "train.tsv", b"sentence\tlabel\n\xff\t1\n"),
        ("ag_news", "train.csv", b'"1","cut sho'),
        ("imdb", "aclImdb_v1.tar.gz", b"\x1f\x8b\x08"),
        ("imdb", "train-00000-of-00001.parquet", b"PAR1"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, name, file, content):
    (tmp_path / name).mkdir()
    (tmp_path / name / file).write_bytes(content)
    with pytest.raises(UsageError, match=f"{file} cannot be read"):
        load(tmp_path, f"dataset={name}")


def test_one_folder_gives_the_whole_split(tmp_path):
    home, options = tmp_path / "hf" / "lab--notes", "dataset.source=lab/notes dataset.text=note"
    for path in ("data/train", "other/train", "other/test", "cut/train-00000-of-00002"):
        standins.write_parquet(home / f"{path}.parquet", note=[path] * 4, label=[0, 1] * 2)
    data = load(tmp_path, "dataset=hf dataset.config=other", options)
    assert_holds(data.train, [(["other/train"], label) for label in (0, 1, 0, 1)])
    with pytest.raises(UsageError, match="it has 1 train files, whose names say 2"):
        load(tmp_path, "dataset=hf dataset.config=cut", options)


def test_images_from_the_hub(tmp_path):
    def png(value):
        Image.fromarray(np.full((5, 9), value, np.uint8)).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    for split in ("train", "test"):
        path = tmp_path / "hf" / "lab--scans" / "data" / f"{split}-00000-of-00001.parquet"
        standins.write_parquet(path, scan=[png(0), png(255)] * 2, label=["b", "a"] * 2)
    data = load(tmp_path, "dataset=hf dataset.source=lab/scans dataset.image=scan dataset.side=8")
    assert (data.shape, data.class_names) == ((3, 8, 8), ("a", "b"))
    assert data.prepare(data.train.inputs).mean((1, 2, 3)).tolist() == [-1, 1, -1, 1]
    assert data.train.targets.tolist() == [1, 0, 1, 0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("dataset.text=note", "test split .* without a label"),
        ("dataset.text=body", 'no column "body"'),
        ("dataset.text=age", "for a text"),
        ("", "Set dataset.text or dataset.image"),
    ],
)
def test_a_wrong_choice_of_columns(tmp_path, options, message):
    for split, labels in (("train", [0, 1]), ("test", [-1, -1])):
        path = tmp_path / "hf" / "lab--notes" / f"{split}.parquet"
        standins.write_parquet(path, note=["a", "b"], age=[3, 4], label=labels)
    with pytest.raises(UsageError, match=message):
        load(tmp_path, "dataset=hf dataset.source=lab/notes", options)


@pytest.fixture
def hub(tmp_path):
    """The parts of the hub's interface that `datasets` uses, on loopback, for one repository."""
    commit, files = "a" * 40, {}
    for seed, split in enumerate(("train", "test")):
        texts, labels = zip(*standins.reviews(400, seed), strict=True)
        standins.write_parquet(path := tmp_path / f"{split}.parquet", text=texts, label=labels)
        files[path.name] = path.read_bytes()
    entries = [{"type": "file", "path": n, "size": len(c), "oid": n} for n, c in files.items()]
    about = {"id": "lab/reviews", "sha": commit, "siblings": [{"rfilename": n} for n in files]}

    requests = []

    class Handler(BaseHTTPRequestHandler):
        def respond(self):
            requests.append(self.path)
            path, status = self.path.partition("?")[0], 200
            asked = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode()
            name = path.rpartition("/")[2]
            if "/resolve/" in path and name in files:
                content = files[name]
            elif "/paths-info/" in path:
                content = json.dumps(
                    [entry for entry in entries if entry["path"] in asked]
                ).encode()
            elif re.search(r"/tree/\w+$", path):
                content = json.dumps(entries).encode()
            elif re.fullmatch(r"/api/datasets/lab/reviews(/revision/\w+)?", path):
                content = json.dumps(about).encode()
            else:
                content, status = b"", 404
            self.send_response(status)
            etag = f'"{hashlib.sha256(content).hexdigest()}"'
            headers = {"Content-Length": len(content), "ETag": etag, "X-Repo-Commit": commit}
            for header in (headers | {"X-Error-Code": "EntryNotFound" * (status == 404)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(b"" if self.command == "HEAD" else content)

        do_GET = do_HEAD = do_POST = respond  # noqa: N815

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.02,)).start()
        yield f"http://127.0.0.1:{running.server_port}", requests
        running.shutdown()


@pytest.mark.slow
def test_a_data_set_by_id_comes_through_the_real_client(tmp_path, hub):
    # The viewer and the download counter are other hosts, which a test has no business with.
    program = (
        "import datasets; datasets.config.USE_PARQUET_EXPORT = False; "
        "from dpkfc.cli import main; main()"
    )
    env = {"HF_ENDPOINT": hub[0], "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path / "home")}
    env |= {"HF_UPDATE_DOWNLOAD_COUNTS": "0", "HF_HUB_DISABLE_TELEMETRY": "1"}
    options = "dataset=hf dataset.source=lab/reviews dataset.text=text batch_size=100 epochs=30"
    parts = QUICK, options, "noise_multiplier=0.05", [f"data_root={tmp_path / 'data'}"]
    finish(start(tmp_path / "out", *parts, command=[sys.executable, "-c", program], env=env))
    result = result_of(*folders(tmp_path / "out"))
    assert result["test_accuracy"] > 0.9
    assert result["secure_noise"]

    hub[1].clear()  # as on a node without a network, where any request would wait for its time-out
    again = start(tmp_path / "out", *parts, command=[sys.executable, "-c", program], env=env)
    assert "already complete" in finish(again)
    assert hub[1] == []
