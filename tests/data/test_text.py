import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.feature_extraction.text import TfidfVectorizer

from dpkfc.data.texts.tokens import Tokenized
from dpkfc.data.texts.words import DocumentCounts
from dpkfc.experiment.assembly.finding import find
from dpkfc.experiment.config.identity import run_id
from tests import standins
from tests.commands import QUICK, config_of, data_of, train

TEXT = st.lists(st.sampled_from(["aa", "bb", "cc", "dd", "ee"]), max_size=12).map(" ".join)


@given(
    public=st.lists(TEXT.filter(bool), min_size=1, max_size=6), private=st.lists(TEXT, min_size=1)
)
def test_a_public_vocabulary_gives_what_scikit_learn_gives(public, private):
    census = DocumentCounts(1)
    census.encode([[text] for text in public])
    words = census.fitted(100, own_vocabulary=True)
    theirs = TfidfVectorizer(sublinear_tf=True, vocabulary=words.slots).fit(public)
    ours = words.decode(torch.from_numpy(words.encode([[text] for text in private])))
    torch.testing.assert_close(ours, torch.tensor(theirs.transform(private).toarray()).float())


@pytest.mark.parametrize("words", ["hashed_idf", "public"])
def test_weights_come_from_the_public_set_alone(tmp_path, words):
    def config(name, private, public):
        standins.write_imdb(tmp_path / name / "imdb", private)
        standins.write_ag_news(tmp_path / name / "ag_news", public)
        return config_of(
            f"dataset=imdb method=dp_sgd text.words={words}", [f"data_root={tmp_path / name}"]
        )

    def first_row(config):
        data = data_of(config)
        return data.prepare(data.train.inputs[:1])

    base, more_private, more_public = config("a", 8, 8), config("b", 10, 8), config("c", 8, 12)
    assert torch.equal(first_row(base), first_row(more_private))
    assert not torch.equal(first_row(base), first_row(more_public))
    assert run_id(base, find(base).hashes) != run_id(more_public, find(more_public).hashes)


def test_a_run_keeps_its_words_and_says_where_they_came_from(tmp_path):
    standins.write_imdb(tmp_path / "imdb")
    standins.write_ag_news(tmp_path / "ag_news")
    options = "dataset=imdb method=dp_sgd text.words=public batch_size=20"
    folder = train(tmp_path / "out", QUICK, options, [f"data_root={tmp_path}"])
    words = json.loads((folder / "words.json").read_text())
    assert (words["slots"]["news"], words["idf"][0], len(words["idf"])) == (0, 1, 12)
    assert "`ag_news`, on which the words" in (folder / "privacy.md").read_text()


@pytest.mark.parametrize("segments", [1, 2])
def test_stored_tokens_decode_to_the_tokenizers_own(tmp_path, segments):
    encoder = Tokenized(str(standins.write_bert(tmp_path)), 8)
    texts = [["good", "so bad"], ["", ""], ["the film is " * 5, "what"]]
    texts = [text[:segments] for text in texts]
    expected = encoder.tokenizer(
        *map(list, zip(*texts, strict=True)),
        truncation=True,
        max_length=8,
        padding="max_length",
        return_tensors="pt",
    )
    found = encoder.decode(torch.from_numpy(encoder.encode(texts)))
    torch.testing.assert_close(found, dict(expected))
    assert (encoder.tokens.first, encoder.tokens.last) == (2, 3)
