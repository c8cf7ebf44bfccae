import csv
import gzip
import io
import json

import pytest
from etils import epath
from hypothesis import given
from hypothesis import strategies as st

from meshtrain import UserError
from meshtrain.data import TextFiles, findings
from meshtrain.data.files import lines
from meshtrain.data.text.documents import Pair

CLEAN = [{"inputs": 'naïve "猫", 1', "targets": "yes"}, {"inputs": "b", "targets": "0"}]


def read(tmp_path, name, content, **options):
    content = content.encode() if isinstance(content, str) else content
    path = epath.Path(tmp_path) / name
    path.write_bytes(gzip.compress(content) if name.endswith(".gz") else content)
    with findings.collecting() as found:
        examples = list(TextFiles(**options).examples(path, True, True))
    found.warn()
    return [{k: x for k, x in each._asdict().items() if x is not None} for each in examples]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", 'inputs\ttargets\nnaïve "猫", 1\tyes\nb\t0\n'),
        ("a b.TSV.gz", '\ufeffinputs\ttargets\r\n\r\nnaïve "猫", 1\tyes\r\n\t\r\nb\t0'),
        ("a.tsv", 'My data\n\nid\t Targets \tINPUTS\n1\tyes\tnaïve "猫", 1\n2\t0\tb\t\n'),
        ("a.csv", 'inputs,targets\n "naïve ""猫"", 1",yes\nb, "0"\n'),
        ("a.csv", 'inputs, targets\n"naïve ""猫"", 1", yes\nb , 0\n'),
        ("a.tsv", '\tinputs\ttargets\n0\t"naïve ""猫"", 1"\tyes\n1\tb\t0\n'),
        (
            "a.json",
            '\ufeff\r\n[\r\n {\r\n  "inputs": "naïve \\"猫\\", 1",\r\n  "targets": "yes"\r\n },'
            '{"targets": 0, "inputs": "b", "x": [{}]}]\r\n',
        ),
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


cells = st.text(st.sampled_from('ab",; \t\né'), min_size=1).filter(str.strip)


@given(st.lists(st.tuples(cells, cells), max_size=4), st.sampled_from(",;\t"))
def test_whatever_a_csv_writer_writes_is_read_back(tmp_path_factory, rows, delimiter):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows([("inputs", "targets"), *rows])
    name = "drawn.tsv" if delimiter == "\t" else "drawn.csv"
    found = read(tmp_path_factory.getbasetemp(), name, text.getvalue())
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
        ("a.jsonl", '{"text": ["a"]}', r"a.jsonl:1: 'text' must be text or a number, not \["),
        ("a.jsonl", '{"text": "\\ud800"}', "a.jsonl:1: 'text' must be text, but is not valid"),
        ("a.jsonl", '{"text": "a"}\n{"inputs": "b"}', "a.jsonl:2: no field named 'text'"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "a.json:3: bad JSON: Expecting"),
        ("a.json", '[\n{"text": "a"},\n{\n"text" "b"}]', "a.json:4: bad JSON: Expecting ':'"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "a.json:2: bad JSON: Extra data"),
        ("a.json", '[\n{"text": "é"}]'.encode("cp1252"), "a.json:2: this is not utf-8"),
        ("a.csv", "id,kind\n1,text\n2,code\n", "a.csv:1: no field named .*TEXT_COLUMN"),
        ("a.tsv", "inputs,targets\na,b\n", r"a.tsv:1: no field .* name the file \*\.csv"),
        ("a.tfrecord-00000-of-00001", b"\1\0", "is a TFRecord of ids"),
        ("shard_aa", '{"text": "a"}', "shard_aa holds JSON lines, but its name does not say so"),
        ("a.txt", "ok\ncafé".encode("cp1252"), "a.txt:2: this is not utf-8 text.*FILE_ENCODING"),
        ("a.txt", "ok".encode("utf-16"), "a.txt:1: this is not utf-8 text"),
        ("a.txt", "ok\n" + "x" * 101, "a.txt:2: the line is over the limit"),
    ],
)
def test_a_fault_is_refused_with_its_file_and_line(tmp_path, monkeypatch, name, content, message):
    monkeypatch.setattr(lines, "MAX_CHARACTERS", 100)
    with pytest.raises(UserError, match=message):
        read(tmp_path, name, content, labels=[0, 1] if "label" in message else None)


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
    assert read(tmp_path, "a.tsv", (tmp_path / "a.tsv").read_bytes()) == pairs


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "inputs\ttargets\nThe capital is \t Rome\n"),
        ("a.csv", "inputs,targets\nThe capital is , Rome\n"),
        ("a.csv", 'inputs, targets\n"The capital is "," Rome"\n'),
        ("a.jsonl", '{"inputs": "The capital is ", "targets": " Rome"}'),
    ],
)
def test_the_spaces_around_a_value_are_text(tmp_path, name, content):
    assert read(tmp_path, name, content) == [{"inputs": "The capital is ", "targets": " Rome"}]


def test_indentation_is_text_and_a_label_has_none(tmp_path):
    code = ["while x:", "    if y:", "\t\tbreak"]
    assert read(tmp_path, "a.txt", "\n  \n".join(code)) == [{"text": line} for line in code]
    (pair,) = read(tmp_path, "a.csv", "inputs,targets\na, 1 ", labels=["no", "yes"])
    assert pair["targets"] == "yes"


@pytest.mark.parametrize(
    "rows",
    [
        [['"It was over', "0"], ['he said "no" twice', "1"], ['at last."', "1"]],
        [['he said "no" twice', "1"], ['"It was over', "0"], ['at last."', "1"]],
        [['"Never closed', "0"], ["plain", "1"]],
        [['"A whole quotation"', "0"], ['"Yes," she said.', '"']],
        [['"One sentence', 'and the next"']],
    ],
)
def test_bare_quotes_in_a_tsv_are_text(tmp_path, rows):
    content = "".join(f"{a}\t{b}\n" for a, b in [["inputs", "targets"], *rows])
    assert [list(row.values()) for row in read(tmp_path, "a.tsv", content)] == rows


def test_a_tsv_that_reads_both_ways_is_read_as_pandas_wrote_it_with_a_warning(tmp_path, caplog):
    content = 'inputs\ttargets\na\t"b\nc\td"\ne\tf\n'
    assert [row["targets"] for row in read(tmp_path, "a.tsv", content)] == ["b\nc\td", "f"]
    assert "as pandas writes it" in caplog.text
    assert read(tmp_path, "b.tsv", 'text\n"a\n\nb"\n""\nc\n') == [{"text": "a\n\nb"}, {"text": "c"}]


def test_unnamed_columns_are_columns_and_text_in_them_is_reported(tmp_path, caplog):
    content = 'v1,v2,,,\nham,hello,,,\nham,"first"," second",,\nspam,a prize\n'
    found = read(tmp_path, "a.csv", content, inputs_column="v2", targets_column="v1")
    assert [row["inputs"] for row in found] == ["hello", "first", "a prize"]
    assert "1 of 3 rows have text in the unnamed columns" in caplog.text
    assert caplog.text.endswith("a.csv:3.\n")


def test_empty_values_are_counted(tmp_path, caplog):
    assert len(read(tmp_path, "a.csv", "inputs,targets\na,b\n,c\nd, \n,e\n")) == 4
    assert read(tmp_path, "b.jsonl", '{"text": "a"}\n{"text": null}\n{"text": " "}') == [
        {"text": "a"}
    ]
    assert read(tmp_path, "c.jsonl", "") == []
    assert caplog.messages == [
        f"2 of 4 rows have empty inputs, and are kept. The first is at {tmp_path}/a.csv:3.",
        f"1 of 4 rows have empty targets, and are kept. The first is at {tmp_path}/a.csv:4.",
        f"2 of 3 rows have empty text, and are skipped. The first is at {tmp_path}/b.jsonl:2.",
        f"1 file(s) hold no rows. The first is at {tmp_path}/c.jsonl.",
    ]


def test_a_text_column_is_found_unless_pairs_are_there_or_are_asked_for(tmp_path):
    content = "Export,\nid,Text\n1,a\n"
    assert read(tmp_path, "a.csv", content) == [{"text": "a"}]
    (prompt,) = TextFiles().prompts(epath.Path(tmp_path / "a.csv"), with_targets=True)
    assert prompt.record == Pair("", "a")
    with pytest.raises(UserError, match="no field named 'inputs' or 'answer' or 'prompt' among"):
        read(tmp_path, "a.csv", content, targets_column="answer")
    both = "text,inputs,targets\na,b,c\n"
    assert read(tmp_path, "a.csv", both) == [{"inputs": "b", "targets": "c"}]


@given(st.lists(cells, max_size=4), st.sampled_from([None, 1]))
def test_a_json_array_may_be_one_long_line(tmp_path_factory, texts, indent):
    content = json.dumps([{"n": [1.5, None], "text": text} for text in texts], indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(lines, "MAX_CHARACTERS", 10)
        found = read(tmp_path_factory.getbasetemp(), "drawn.json", content)
    assert [row["text"] for row in found] == texts


def test_json_numbers_are_taught_as_they_are_written(tmp_path):
    content = '[{"inputs": 2.50, "targets": 1e3}, {"inputs": 7, "targets": true}]'
    found = read(tmp_path, "a.json", content)
    assert [list(row.values()) for row in found] == [["2.50", "1e3"], ["7", "true"]]


@pytest.mark.parametrize(
    ("options", "unsuited", "suited", "macro"),
    [
        ({"text_column": "body"}, "a.txt", "b.jsonl-00000-of-00002", "TEXT_COLUMN"),
        ({"targets_column": 1}, "a.dat.gz", "b.tsv", "TARGETS_COLUMN"),
        ({"unit": "paragraph"}, "a.csv", "b.txt", "TEXT_UNIT"),
        ({"encoding": "cp1252"}, "a.parquet", "b.csv", "FILE_ENCODING"),
    ],
)
def test_a_setting_must_suit_some_file(options, unsuited, suited, macro):
    files = TextFiles(**options)
    files.check_settings([epath.Path(unsuited), epath.Path(suited)])
    with pytest.raises(UserError, match=f"{macro} = .* has no effect on {unsuited}"):
        files.check_settings([epath.Path(unsuited)])


FLAGS = (
    "{{ q }}{% if flag %} F{% endif %}{% if n %} N{% endif %}{% if n == 2 %}!{% endif %} {{ flag }}"
)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.jsonl",
            '{"q": "0", "flag": false, "n": 0, "targets": "t"}\n'
            '{"q": "b", "flag": true, "n": 2.0, "targets": "t"}',
        ),
        ("a.csv", "q,flag,n,targets\n0,false,0,t\nb,true,2.0,t"),
    ],
)
def test_false_and_zero_are_false_in_a_template_and_a_text_is_true(tmp_path, name, content):
    rows = read(tmp_path, name, content, inputs_template="{% if q %}Q{% endif %}" + FLAGS)
    assert [row["inputs"] for row in rows] == ["Q0 false", "Qb F N! true"]


def test_trls_texts_are_a_pair_and_a_prompt_beside_a_text_is_not(tmp_path, caplog):
    rows = read(tmp_path, "a.csv", "prompt,completion,system\na,b,\nc,d,be kind")
    assert rows == [{"inputs": "a", "targets": "b"}, {"inputs": "c", "targets": "d"}]
    assert "1 of 2 rows have `system` or `tools`" in caplog.text
    assert read(tmp_path, "b.csv", "prompt,text\na,b") == [{"text": "b"}]


@pytest.mark.parametrize(
    ("name", "content"),
    [("a.csv", "q,n,targets\nx,10,t"), ("a.json", '{"q":"x","n":10,"targets":"t"}')],
)
def test_a_number_in_a_template_computes_and_also_joins_a_text(tmp_path, name, content):
    template = "{{ n > 9 }} {{ n + n }} {{ q + n }} {{ n == '10' }} {{ n.zfill(3) }}"
    (row,) = read(tmp_path, name, content, inputs_template=template)
    assert row["inputs"] == "true 20 x10 true 010"


@pytest.mark.parametrize("spell", [json.dumps, lambda x: json.dumps(x, indent=1), repr])
def test_messages_in_a_csv_may_be_json_or_python(tmp_path, spell):
    def rows(*cells):
        text = io.StringIO()
        csv.writer(text).writerows([("prompt", "completion"), cells])
        return read(tmp_path, "a.csv", text.getvalue())

    prompt, reply = [{"role": "user", "content": "it's"}], [{"role": "assistant", "content": "b"}]
    assert rows(spell(prompt), spell(reply))[0]["messages"] == prompt + reply
    no_message = spell([{"from": "Paris", "role": "CEO"}])
    assert rows("a", no_message) == [{"inputs": "a", "targets": no_message}]


def test_a_completion_that_is_undesirable_or_unread_is_told_of(tmp_path, caplog):
    rows = read(tmp_path, "a.csv", "prompt,completion,label\na,b,True\nc,d,False")
    assert rows == [{"inputs": "a", "targets": "b"}]
    assert read(tmp_path, "b.csv", "prompt,completion,text\na,b,c") == [{"text": "c"}]
    assert "1 of 2 rows have `label: false`" in caplog.text
    assert "1 of 1 rows have a `completion` that is not read" in caplog.text
