import csv
import gzip
import io

import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from meshtrain import UserError
from meshtrain.data import TextFiles
from meshtrain.data.files import lines

CLEAN = [{"inputs": 'naïve "猫", 1', "targets": "yes"}, {"inputs": "b", "targets": "0"}]


def read(tmp_path, name, content, **options):
    content = content.encode() if isinstance(content, str) else content
    path = epath.Path(tmp_path) / name
    path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    return list(TextFiles(**options).examples(path, True, True))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'inputs\ttargets\nnaïve "猫", 1\tyes\nb\t0\n'),
        ("a b.TSV.gz", '\ufeffinputs\ttargets\r\n\r\nnaïve "猫", 1\tyes\r\n\t\r\nb\t0'),
        ("a.tsv", 'My data\n\nid\t Targets \tINPUTS\n1\tyes\tnaïve "猫", 1\n2\t0\tb\t\n'),
        ("a.csv", 'inputs,targets\n"naïve ""猫"", 1",yes\nb, 0\n'),
        ("a.csv", 'Title;\r"inputs";"targets"\r"naïve ""猫"", 1";yes\r;\rb;0\r'),
        (
            "a.jsonl",
            '{"inputs": "naïve \\"猫\\", 1", "targets": "yes"}\n\n'
            '{"x": 1, "Targets": 0, "inputs": "b"}',
        ),
    ],
)
def test_tables_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == CLEAN


cells = st.text(st.sampled_from('ab",; \né'), min_size=1).map(str.strip).filter(bool)


@given(st.lists(st.tuples(cells, cells), max_size=4), st.sampled_from(",;"))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("inputs", "targets"), *rows])
    found = read(tmp_path_factory.getbasetemp(), "drawn.csv", text.getvalue())
    assert [(row["inputs"], row["targets"]) for row in found] == rows


def test_columns_by_name_or_place_with_a_prefix_and_named_labels(tmp_path):
    options = {"inputs_prefix": "say: ", "labels": ["no", "yes"]}
    expected = [{"inputs": "say: a", "targets": "yes"}]
    assert (
        read(tmp_path, "a.tsv", "s\tl\na\t1", inputs_column="s", targets_column="l", **options)
        == expected
    )
    assert (
        read(tmp_path, "a.csv", "yes,a", inputs_column=1, targets_column=0, **options) == expected
    )


@pytest.mark.parametrize(
    ("unit", "texts"),
    [("line", ["a", "b", "c"]), ("paragraph", ["a\nb", "c"]), ("file", ["a\nb\n\nc"])],
)
def test_the_units_of_plain_text(tmp_path, unit, texts):
    content = "a\r\nb\r\n\r\nc".encode("utf-16")
    assert read(tmp_path, "a.txt", content, unit=unit, encoding="utf-16") == [
        {"text": t} for t in texts
    ]
    with pytest.raises(UserError, match=r"a\.txt:1: this is not utf-16 text"):
        read(tmp_path, "a.txt", "plain text", unit=unit, encoding="utf-16")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.tsv", "inputs\ttargets\na\t0\nb\n", "a.tsv:3: the row has 1 field"),
        ("a.csv", "inputs,targets\na,b,0\n", "a.csv:2: the row has 3 field"),
        ("a.csv", 'inputs,targets\n"a\nb",0\n"c,1\nd,0\n', "a.csv:4: bad CSV"),
        ("a.tsv", "text\ttargets\n", r"a.tsv:1: no field named 'inputs'.*INPUTS_COLUMN"),
        ("a.tsv", "inputs\tinputs\ttargets\n", "more than one column"),
        ("a.tsv", "inputs\ttargets\na\t2\n", r"a.tsv:2: the label '2' is not one of"),
        (
            "a.jsonl",
            '{"inputs": "a", "targets": 0}\n{"inputs": "b"}',
            "a.jsonl:2: no field named 'targets'",
        ),
        ("a.jsonl", '\n{"inputs": "a", "targets": 0', "a.jsonl:2: bad JSON"),
        ("a.jsonl", '{"inputs": null, "targets": 0}', "a.jsonl:1: 'inputs' must be text"),
        ("a.jsonl", "[1]", "not a JSON object"),
        ("a.txt", "ok\ncafé".encode("cp1252"), "a.txt:2: this is not utf-8 text.*FILE_ENCODING"),
        ("a.txt", "ok".encode("utf-16"), "a.txt:1: this is not utf-8 text"),
        ("a.txt", "ok\n" + "x" * 101, "a.txt:2: the line is over the limit"),
    ],
)
def test_a_fault_is_refused_with_its_file_and_line(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(lines, "MAX_LINE_CHARACTERS", 100)
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content, labels=[0, 1])


@pytest.mark.parametrize(("name", "empty"), [("a.csv", '""'), ("a.tsv", "")])
def test_an_empty_prompt_in_a_table_of_one_column_keeps_its_row(tmp_path, name, empty):
    (tmp_path / name).write_text(f"inputs\nfirst\n{empty}\nlast\n\n\n")
    prompts = TextFiles().prompts(epath.Path(tmp_path / name), with_targets=False)
    assert [prompt.shown["inputs"] for prompt in prompts] == ["first", "", "last"]


@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_a_tsv_that_a_spreadsheet_has_quoted(tmp_path, quoting):
    pairs = [{"inputs": 'it is "open"', "targets": '"Yes"'}, {"inputs": "plain", "targets": "no"}]
    with open(tmp_path / "a.tsv", "w", newline="") as file:
        writer = csv.DictWriter(file, ["inputs", "targets"], delimiter="\t", quoting=quoting)
        writer.writeheader()
        writer.writerows(pairs)
    assert list(TextFiles().examples(epath.Path(tmp_path / "a.tsv"), True, True)) == pairs
