"""A quote is CSV's where a program wrote the file so, and text where none did."""

import csv
import io

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.batch.conftest import prompts
from tokenmill.errors import DatasetError

SPEECH = ["He stood up.", '"It is late.', "We must go.", 'Get your coat."', "They left."]


def joined(texts, delimiter="\t", key=str):
    return f"id{delimiter}text\n" + "".join(
        f"{key(n)}{delimiter}{t}\n" for n, t in enumerate(texts)
    )


@pytest.mark.parametrize(
    "texts",
    [
        SPEECH,
        ["    return 1"],
        ['"Stop."', "He stood up."],
        ['"Stop, you."', 'A 5" nail.'],
        ['"Stop," he said.', '"Why?"'],
        ['"It is late.', "We must go."],
    ],
)
def test_in_unquoted_tsv_each_line_is_a_row_with_its_quotes(read, texts):
    assert read("a.tsv", joined(texts)) == read("a.txt", joined(texts)) == texts


def test_in_a_typed_column_too(read):
    texts = [*SPEECH, 'She said "no".']
    assert read("a.csv", "\n".join(["text", *texts])) == texts


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.tsv", joined(SPEECH, key="s{}".format)),
        ("a.tsv", "\n".join(["text", *SPEECH])),
        ("a.csv", joined(SPEECH, ",")),
    ],
)
def test_a_quote_around_what_look_like_rows_needs_a_flag(read, name, data):
    with pytest.raises(DatasetError, match=r"opens on line 3 and closes on line 5.*--quoting none"):
        read(name, data)
    assert read(name, data, quoting="none") == SPEECH
    assert len(read(name, data, quoting="csv")) == 3


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@given(st.lists(st.text('ab ,;"\t\n', max_size=9).map("a{}".format), min_size=1, max_size=4))
def test_what_a_csv_writer_wrote_is_never_misread(tmp_path_factory, delimiter, quoting, texts):
    writer = csv.writer(file := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([("id", "text"), *enumerate(texts)])
    (path := tmp_path_factory.getbasetemp() / "written.csv").write_text(file.getvalue(), newline="")
    try:
        found = prompts(path)
    except DatasetError:
        found = prompts(path, quoting="csv")
        assert any(delimiter in text.partition("\n")[2] for text in texts)
    assert found == texts


def test_a_spreadsheets_tsv(read):
    data = 'id\ttext\n1\t"Tea, please"\n2\tNo milk\n3\t"if a:\n\treturn b"\n'
    assert read("a.tsv", data) == ["Tea, please", "No milk", "if a:\n\treturn b"]
