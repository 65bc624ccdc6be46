import csv
import gzip
import io
import json
import lzma
import math
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dpkfc.data import DataRequest, storage
from dpkfc.data.source import Source
from dpkfc.data.spelling import MISSING, bucket, column_name, number, word
from dpkfc.data.tables.cells import Cells
from dpkfc.data.tables.table import table
from dpkfc.data.texts.words import BagOfWords, words_of
from dpkfc.errors import UsageError
from dpkfc.experiment.config.compose import Composer
from dpkfc.experiment.config.grid import grid
from tests.commands import QUICK, data_of, result_of, train

pytestmark = pytest.mark.filterwarnings("ignore:.*one example or none")

ROLES = {"label": "ill", "ranges": {"age": [0, 100]}, "categories": {"sex": ["f", "m"]}}
TEXT = {"label": "ill", "text": "note"}
CLEAN = "age,sex,ill\n25,f,1\n62.5,m,0\n,m,1\n130,,0\n"
# age, age is missing, f, m, sex is missing
FEATURES = [[-0.5, 0, 1, 0, 0], [0.25, 0, 0, 1, 0], [0, 1, 0, 1, 0], [1, 0, 0, 0, 1]]


@pytest.fixture
def read(tmp_path):
    """The file is its own test set, so that every row is in the training split."""

    def read(content, name="t.csv", roles=ROLES, words=61, **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        request = DataRequest(Path(), split_seed=0, text=BagOfWords(words))
        return table(request, **{"path": str(path), "test_path": str(path)} | roles | options)

    return read


def features(data):
    return data.prepare(data.train.inputs)


def as_csv(*rows):
    csv.writer(buffer := io.StringIO()).writerows(rows)
    return buffer.getvalue()


def frame():
    return pd.read_csv(io.StringIO(CLEAN))


def workbook():
    frame().to_excel(buffer := io.BytesIO(), index=False, startrow=2, startcol=1)
    return buffer.getvalue()


SAME = {
    "clean.csv": CLEAN,
    "tabs.tsv": CLEAN.replace(",", "\t"),
    "bars.txt": CLEAN.replace(",", " | "),
    "german.csv": CLEAN.replace(",", ";").replace(".", ","),
    "windows.csv": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": CLEAN.replace("\n", "\r"),
    "unicode.txt": CLEAN.replace(",", "\t").encode("utf-16"),
    "empty-rows.csv": "\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "empty-columns.csv": CLEAN.replace("\n", ",,\n"),
    "typed.csv": 'Ill , SEX,Age\n1.0, F ,+25\n 0,"M",6.25E1\n1.00e+00,m.,N/A\n0.0,NA,130\n',
    "rows.jsonl": frame().to_json(orient="records", lines=True).replace('"age":null,', ""),
    "columns.parquet": frame().to_parquet(),
    "packed.csv.gz": gzip.compress(CLEAN.encode("utf-16")),
    "packed.csv.xz": lzma.compress(CLEAN.encode()),
    "book.xlsx": workbook(),
    "truths.csv": CLEAN.replace("f,1", "f,True").replace("m,0", "m,FALSE"),
    "nulls.csv": CLEAN.replace("\n,m", "\n\\N,m"),
}


@pytest.mark.parametrize("name", SAME)
def test_files_as_people_save_them_give_the_same_features(read, name):
    data = read(SAME[name], name)
    assert features(data).tolist() == FEATURES
    assert (data.train.targets.tolist(), data.class_names) == ([1, 0, 1, 0], ("0", "1"))
    assert data.shape == (5,)


@pytest.mark.parametrize(
    ("content", "message"),
    [("Ill, by age\n\n" + CLEAN, "'Ill, by age' above"), (CLEAN + "age,sex,ill\n", "row 6")],
)
def test_skipped_lines_are_reported(read, content, message):
    with pytest.warns(UserWarning, match=message):
        assert features(read(content)).tolist() == FEATURES


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (CLEAN + '"1,234",f,1', {}, "row 6: in column age, '1,234' is 1234 .*decimal=comma"),
        ("age;sex;ill\n1.234;f;1", {}, "row 2: in column age, .*dataset.decimal"),
        (CLEAN + "old,f,1", {}, "row 6: in column age, 'old' is no finite number"),
        ("age;sex;ill\n1.234;f;1\n2.345;m;0", {}, r"row 2: .*'1.234'.* Set one of them\.$"),
        (CLEAN + "1e999,f,1", {}, "no finite number"),
        (CLEAN + "1,x,1", {}, "row 6: in column sex, 'x' is none of f, m"),
        (CLEAN + "1,f,", {}, "row 6: column ill has no label"),
        (CLEAN + "1,f", {}, "row 6: it has 2 cells for 3 columns"),
        (CLEAN + "1,5,f,1", {}, "row 6: it has 4 cells"),
        (CLEAN + '1,"f,1\n2,f,0', {}, "row 6: its quotes .*dataset.quotes=false"),
        ((CLEAN + "1,f,é").encode("cp1252"), {}, "row 6: .*dataset.encoding"),
        (CLEAN, {"encoding": "klingon"}, "klingon is unknown"),
        (CLEAN + "old,x,1\n1,f,", {}, r"row 6: .*'old'.*\n.*row 6: .*'x'.*\n.*row 7: .*no label"),
        ('age,sex,ill\n1,"f,1\n' + "2,m,0\n" * 40 + '3,m",1', {}, "row 2: a quote runs on"),
        (CLEAN + "1,f,None", {}, "'None', which may mean that it is missing"),
        (CLEAN + "1,f,\\N", {}, "row 6: column ill has no label"),
        (CLEAN.partition("\n")[2], {}, "no header, name its columns"),
        ("seen,ill\n01/02/2020,1", {"ranges": {}, "categories": {}}, "row 2: .*day_first"),
        (b"\x1f\x8b\x08 cut", {"name": "t.csv.gz"}, "cannot be read"),
        (CLEAN, {"name": "t.xlsx"}, "cannot be read as a workbook"),
        (CLEAN, {"label": "il"}, "no column il. Did you mean ill"),
        (CLEAN, {"ignore": ["Age"]}, "age more than one role"),
        (CLEAN, {"ranges": {"age": [1, 1]}}, "LOW below HIGH"),
        (CLEAN, {"buckets": {"city": 10**9}}, "limit of 4,194,304 values"),
        (CLEAN, {"path": "absent.csv"}, "no file 'absent.csv'"),
        ("age,sex,Sex,ill\n", {}, "two columns named 'sex'"),
        ("age,sex,ill\n", {}, "no examples"),
        ("age,sex,ill\n1,f,a\n2,m,A", {}, "two classes"),
        ("", {}, "no header"),
        (CLEAN, {"name": "t.parquet"}, "cannot be read as Parquet"),
        ('{"ill": 1}\n[', {"name": "t.jsonl"}, "row 2: JSON Lines"),
        ('{"ill": 1, "sex": ["f"]}', {"name": "t.jsonl"}, "row 1: in column sex, .* list data"),
    ],
)
def test_bad_input_names_its_cause(read, content, options, message):
    with pytest.raises(UsageError, match=message):
        read(content, **options)


@pytest.mark.parametrize(
    ("cell", "decimal", "value"),
    [
        ("1,234", "point", 1234),
        ("1,234", "comma", 1.234),
        ("1.234", "comma", 1234),
        ("1.234", None, 1.234),
        ("0,125", None, 0.125),
        ("1,234.5", None, 1234.5),
        ("1.234,5", None, 1234.5),
        ("\u22121\u00a0234,5", None, -1234.5),
    ],
)
def test_numbers(cell, decimal, value):
    assert number(cell, decimal) == value


def test_words_as_labels_in_a_stated_encoding(read):
    content = "age,sex,ill\n1,f, Sévère\n2,NA,mild\n3,f,SÉVÈRE".encode("cp1252")
    data = read(content, encoding="cp1252", categories={"sex": ["f", "NA"]})
    assert (data.class_names, data.train.targets.tolist()) == (("mild", "sévère"), [1, 0, 1])
    assert features(data)[1, 2:].tolist() == [0, 1, 0]  # a stated category is never missing


def test_too_many_classes_are_refused(read, monkeypatch):
    monkeypatch.setitem(storage.LIMITS, "classes", 2)
    with pytest.raises(UsageError, match="limit of 2 classes"):
        read(CLEAN + "1,f,2\nnever,read")


def test_a_text_is_its_hashed_words_at_norm_one(read):
    data = read(as_csv(["note", "ill"], ['Dry cough,\n"DRY"', 1], ["", 0]), roles=TEXT)
    expected = torch.zeros(2, 61)
    weights = torch.tensor([1 + math.log(2), 1])
    expected[0, [bucket("dry", 61), bucket("cough", 61)]] = weights / weights.norm()
    torch.testing.assert_close(features(data), expected)
    assert (data.shape, data.train.inputs.shape) == ((61,), (2, 31))
    assert bucket("cough", 8192) == 7341  # saved models depend on it


def test_a_quote_never_swallows_rows_of_a_tsv_unasked(read):
    content = 'note\till\n"so\t1\nbad"\t0\nfine\t1\n'
    with pytest.raises(UsageError, match=r"row 2: .*dataset\.quotes"):
        read(content, roles=TEXT)
    assert read(content, roles=TEXT, quotes=False).train.targets.tolist() == [1, 0, 1]
    assert read(content, roles=TEXT, quotes=True).train.targets.tolist() == [0, 1]


WORDS = st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=12)
ROWS = st.fixed_dictionaries(
    {
        "age": st.floats(-1e6, 1e6) | st.integers(0, 99) | st.sampled_from(["", "NA", "7,5"]),
        "sex": st.sampled_from(["f", "M", ""]),
        "note": WORDS | st.integers(0, 9),
        "ill": st.sampled_from("abc"),
    }
)


@pytest.mark.parametrize("name", ["t.csv", "t.jsonl"])
@pytest.mark.parametrize(
    "roles", [ROLES | {"buckets": {"note": 7}}, TEXT | {"ignore": ["age", "sex"]}]
)
@given(rows=st.lists(ROWS, min_size=2, max_size=5), new=ROWS, place=st.integers(0, 1))
def test_no_row_changes_the_features_of_another(read, name, roles, rows, new, place):
    def encoded(rows):
        rows = [*rows, *(rows[-1] | {"ill": label} for label in "ab")]
        as_json = "\n".join(map(json.dumps, rows))
        cells = ([row[column] for column in new] for row in rows)
        content = as_csv(new, *cells) if name == "t.csv" else as_json
        return features(read(content, name, roles))[:-2].tolist()

    before = encoded(rows)
    added = encoded([*rows[:place], new, *rows[place:]])
    changed = encoded([*rows[:place], new, *rows[place + 1 :]])
    assert added[:place] + added[place + 1 :] == before
    assert changed[:place] + changed[place + 1 :] == before[:place] + before[place + 1 :]


def test_probes_follow_the_schema_alone(read):
    def probes(data):
        return torch.cat([x for x, _ in data.probes.draw(300, torch.Generator().manual_seed(0))])

    rows = probes(read(CLEAN))
    assert torch.equal(rows, probes(read("age,sex,ill\n1,f,a\n2,f,b")))
    assert rows.mean(0).tolist() == pytest.approx([0, 0, 0.5, 0.5, 0], abs=0.1)
    assert 0.9 < rows[:, 0].abs().max() <= 1
    texts = probes(read("note,ill\na,0\nb,1", roles=TEXT, words=4096))
    torch.testing.assert_close(texts.norm(dim=1), torch.ones(300))
    assert texts.count_nonzero(dim=1).max() <= 256


@pytest.mark.parametrize(("content", "roles"), [(CLEAN, ROLES), ("note,ill\na,0\nb,1", TEXT)])
def test_decoding_stays_on_the_device(read, content, roles):
    data = read(content, roles=roles)
    assert data.prepare(data.train.inputs.to("meta")).is_meta


def ages(start, stop):
    rows = ([age, "fm"[age % 2], "yes" if age > 500 else "no"] for age in range(start, stop, 2))
    return as_csv(["Age (days)", "sex", "ill"], *rows)


def test_the_test_set_is_held_out_by_the_usual_coins(read):
    roles = ROLES | {"ranges": {"age_days": [0, 1000]}}
    whole = read(ages(0, 1000), roles=roles).train
    data = read(ages(0, 1000), roles=roles, test_path=None, test_share=0.3)
    expected = whole.hold_out(0.3, 0, "test")
    for split, reference in zip((data.train, data.test), expected, strict=True):
        assert torch.equal(split.inputs, reference.inputs)
        assert torch.equal(split.targets, reference.targets)


@pytest.mark.parametrize("method", ["dp_kfac_pink", "dp_kfac_public"])
def test_training_from_the_command_line(tmp_path, method):
    (tmp_path / "private.csv").write_text(ages(0, 1000))
    (tmp_path / "public.csv").write_text(ages(1, 1000))
    folder = train(
        tmp_path / "runs",
        QUICK,
        f"dataset=csv dataset.label=ill method={method} public=csv epochs=10 epsilon=8",
        "dataset.ranges.age_days=[0,1000] dataset.categories.sex=[f,m]",
        [f"dataset.path={tmp_path}/private.csv", f"public_options.path={tmp_path}/public.csv"],
    )
    result = result_of(folder)
    assert result["secure_noise"]
    assert result["test_accuracy"] > 0.75


def test_a_file_without_a_header_and_a_folder_of_parquet_files(read, tmp_path):
    with pytest.warns(UserWarning, match="'a title' above"):
        data = read("a title\n" + CLEAN.partition("\n")[2], columns=["Age", "sex", "ill"])
    assert features(data).tolist() == FEATURES
    (folder := tmp_path / "parts").mkdir()
    for part in range(2):
        frame()[2 * part : 2 * part + 2].to_parquet(folder / f"{part}.parquet", index=False)
    assert features(read("", path=str(folder), test_path=str(folder))).tolist() == FEATURES


@pytest.mark.parametrize(
    "cell",
    [
        "2020-01-31",
        "2020/1/31 17:05",
        "31.01.2020",
        "31/01/2020",
        "1/31/20",
        "31 Jan 2020",
        "January 31, 2020",
    ],
)
def test_dates(read, cell):
    roles = {"label": "ill", "dates": {"seen": ["2020-01-01", "2020-02-10"]}}
    data = read(as_csv(["seen", "ill"], [cell, 0], ["", 1]), roles=roles)
    assert features(data).tolist() == [[0.5, 0], [0, 1]]


def test_other_takes_what_is_not_listed_and_yaml_may_have_turned_no_into_false(read):
    roles = {"label": "ill", "categories": {"dose": [False, "Up"]}, "other": ["dose"]}
    data = read("dose,ill\nNo,0\nup,1\ndown,1\n,0", roles=roles)
    assert features(data).tolist() == torch.eye(4).tolist()


def test_text_beside_other_columns(read):
    content = "age,note,ill\n25,dry cough,0\n75,,1"
    data = read(content, roles=TEXT | {"ranges": {"age": [0, 100]}})
    words = features(read(content, roles=TEXT | {"ignore": ["age"]}))
    assert torch.equal(features(data), torch.cat([torch.tensor([[-0.5, 0], [0.5, 0]]), words], 1))
    assert next(data.probes.draw(3, torch.Generator()))[0].shape == (3, 63)


def test_a_column_wholly_outside_its_range_is_named(read):
    with pytest.warns(UserWarning, match="every value of age lies outside"):
        read("age,sex,ill\n300,f,0\n400,m,1")


def test_words_keep_their_marks():
    assert words_of(["दिन दान", "தமிழ் İyi iyi"]) == ["दिन", "दान", "தமிழ்", "iyi", "iyi"]
    assert words_of(["ดี ดู"]) == ["ดี", "ดู"]
    assert column_name("दिन") != column_name("दान")


def test_headings_and_words_as_people_type_them(tmp_path):
    path = tmp_path / "a, b.csv"
    rows = ["1,2,3,4,${x},>5", "2,3,4,5,größer,<=5"] * 10
    path.write_text("\n".join(['Age.Years,Größe,CD4+,CD4-,kind,"ill, or not"', *rows]))
    ranges = (f"dataset.ranges.{name}=[0,8]" for name in ("Age.Years", "Größe", "CD4+", "CD4-"))
    arguments = ["dataset=csv", f"dataset.path={path}", "dataset.label=ill, or not", *ranges]
    arguments += ["dataset.categories.kind=[${x},größer]", "dataset.classes=[<=5,>5]"]
    (point,) = grid(composer := Composer(), [*arguments, "dataset.test_share=0"], multirun=False)
    data = data_of(composer.config(point))
    assert [*data.encoder.columns] == ["age_years", "cd4_minus", "cd4_plus", "grosse", "kind"]
    assert features(data)[0].tolist() == [-0.75, 0, 0, 0, -0.25, 0, -0.5, 0, 1, 0, 0]
    assert data.train.targets[:2].tolist() == [1, 0]


PIECES = st.sampled_from([*"0123456789.,-+eE _'aZé/", "123", "NA", "true", "2020-01-02", "\u00a0"])


@given(
    st.lists(st.lists(PIECES, max_size=6).map("".join), min_size=1, max_size=30),
    st.sampled_from([None, "point", "comma"]),
    st.booleans(),
)
def test_cells_in_bulk_are_read_as_each_is_alone(texts, decimal, semicolons):
    cells = Cells(pa.array(texts), Source(decimal=decimal), semicolons)
    for text, place in zip(texts, cells.codes, strict=True):
        try:
            expected = number(text, decimal, suspect_points=semicolons)
        except UsageError:
            expected = math.nan
        assert cells.numbers[place] == pytest.approx(expected, nan_ok=True, rel=1e-15)
        assert cells.words[place] == word(text)
        assert cells.missing[place] == (word(text) in ("", *MISSING))
