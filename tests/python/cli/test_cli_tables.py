"""CSV, Parquet, Arrow and data sets by name."""

import csv
import json
import re
from pathlib import Path

import datasets
import pyarrow as pa
import pytest
from cli_support import SUMS, assert_same_adapter, assistant, calling, user, write_lines
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from pyarrow import feather, parquet

from kt_kernel.data._settings import DataSettings
from kt_kernel.data._sources import Split, read_records

AWKWARD = [{"prompt": 'a, "b";\nc', "completion": value} for value in ("007", "None", "2024-01-02", "1.50", " café")]


def write_csv(path, records, **options):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        table = csv.DictWriter(file, list(records[0]), **options)
        table.writeheader()
        for record in records:
            table.writerow({key: json.dumps(item) if isinstance(item, list) else item for key, item in record.items()})
    return path


def read(source, **options):
    return [(record.prompt, record.target) for record in read_records(source, DataSettings(**options))]


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


@pytest.mark.slow
def test_every_format_and_several_files_give_the_same_adapter(train_on):
    records = AWKWARD + SUMS
    renamed = [{"Id": 1, "Ask": record["prompt"], "text": record["completion"]} for record in records]
    parquet.write_table(pa.Table.from_pylist(records), "a [1].parquet")
    feather.write_feather(pa.Table.from_pylist(records[:9]), "first.arrow")
    sources = {
        "lines": ("--data", write_lines("a.jsonl", records)),
        "csv": ("--data", write_csv("a.csv", renamed, delimiter=";"), "--columns", "prompt=ask,completion=text"),
        "parquet": ("--data", "a [1].parquet"),
        "several": ("--data", "first.arrow", write_csv("rest.TSV", records[9:], delimiter="\t")),
    }
    for name, options in sources.items():
        assert train_on(*options, "--steps", 2, "--batch-size", 22, "--output", name).status == 0
        assert_same_adapter(name, "lines")


@settings(max_examples=80, suppress_health_check=list(HealthCheck))
@given(
    st.lists(st.tuples(*[st.text('ab,;\t|"\n é😀#', min_size=1).filter(str.strip)] * 2), min_size=1, max_size=5),
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_text_survives_in_a_csv(tmp_path, rows, separator, quoting):
    records = [{"prompt": prompt, "completion": completion} for prompt, completion in rows]
    assert read(write_csv(tmp_path / "a.csv", records, delimiter=separator, quoting=quoting)) == rows


@pytest.mark.parametrize(
    ("text", "lines"),
    [
        ('Export of "prompts", May\n\nPROMPT ,Completion,\n"a,\nb",c,\n\n,,\nd,e,\n', [4, 8]),
        ('sep=;\ncompletion;id;prompt\nc;1;"a,\nb"\n  \ncompletion;id;prompt\ne;2;d', [3, 7]),
        ('prompt, completion\n"a,\nb", c\nd, "e"\n', [2, 4]),
    ],
)
@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r")])
def test_a_csv_reads_the_same_however_it_was_saved(write, text, lines, encoding, newline):
    records = list(read_records(write(text.replace("\n", newline).encode(encoding), "a.csv"), DataSettings()))
    assert [(r.place.number, r.prompt, r.target) for r in records] == [(lines[0], "a,\nb", "c"), (lines[1], "d", "e")]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("text\na\nb, c\n", "line 3: 2 cells under 1 names"),
        ('text\na\n"b\nc\n', "line 3: invalid CSV"),
        ('text\na\n"b" c\n', "line 3: invalid CSV"),
        ("prompt,completion\na,b\nc\n", r'line 3: .*"completion" \(null\)'),
        ("```csv\ntext\na\n```\n", "line 4: a Markdown fence"),
        ("text,text\na,b\n", "line 1: two columns"),
        ("title,body\na,b\n", "line 1: .*title,body.*--columns"),
        ("text\n", "no records"),
        ("", "no records"),
    ],
)
def test_a_bad_csv_is_reported_with_its_line(write, text, cause):
    with pytest.raises(ValueError, match=rf"a\.csv.*{cause}"):
        read(write(text, "a.csv"))


def test_neither_a_title_nor_a_line_of_a_cell_is_taken_for_the_header(write):
    cell = "a table:\nquestion,answer,context"
    assert read(write(f'System,CRM\ntext\n"{cell}"\n', "a.csv")) == [("", cell)]
    assert read(write("text\na, b\n", "a.tsv")) == [("", "a, b")]


def test_what_a_spreadsheet_hides_is_kept_and_reported(write, capsys):
    cells = ["plain", " a ", "a\xa0b", "e\u0301"]
    assert read(write("\n".join(["Title", "text", *cells]), "a.csv")) == [("", cell) for cell in cells]
    notes = re.findall(r"1 (left out|with white space|with no-break|with accents).*line (\d)", capsys.readouterr().out)
    assert notes == [("left out", "1"), ("with white space", "4"), ("with no-break", "5"), ("with accents", "6")]


def test_chats_with_unlike_tool_calls_are_the_same_in_every_format(tmp_path):
    records = [
        {"prompt": [user("Q")], "completion": [turn]}
        for turn in (calling({"city": "Oslo"}), calling({"day": 3}), assistant("A", weight=1))
    ]
    expected = read(write_lines(tmp_path / "a.jsonl", records))
    parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    as_json = datasets.Features({name: datasets.List(datasets.Json()) for name in records[0]})
    datasets.Dataset.from_list(records, features=as_json).save_to_disk(tmp_path / "saved")
    assert read(write_csv(tmp_path / "a.csv", records)) == expected
    assert read(tmp_path / "a.parquet") == expected
    assert read(next(tmp_path.glob("saved/*.arrow"))) == expected
    assert read(Split("train"), dataset=str(tmp_path / "saved")) == expected


@pytest.mark.parametrize(
    ("columns", "cause"),
    [
        ({"text": ["a", None]}, r'row 2: .*"text" \(null\)'),
        ({"text": [b"a"]}, "row 1: .*must be a string"),
        ({"text": ["a", "b" * 10_000_001]}, "row 2: .*longer than the limit"),
        ({"text": ["b" * 41_000_000]}, "row 1: .*longer than the limit"),
        ({"body": ["a"]}, "no known column among body"),
    ],
)
def test_a_bad_parquet_file_is_reported_with_its_row(tmp_path, columns, cause):
    parquet.write_table(pa.table(columns), path := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match=rf"a\.parquet.*{cause}"):
        read(path)
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"a\.parquet cannot be read as Parquet"):
        read(path)


@pytest.mark.slow
def test_a_data_set_is_read_by_subset_and_split(train_on):
    Path("set/sums").mkdir(parents=True)
    files = [{"split": split, "path": f"sums/{split}.parquet"} for split in ("train", "test")]
    Path("set/README.md").write_text(
        f"---\nconfigs: {json.dumps([{'config_name': 'sums', 'data_files': files}])}\n---\n"
    )
    for split, records in (("train", SUMS), ("test", AWKWARD)):
        parquet.write_table(pa.Table.from_pylist(records), f"set/sums/{split}.parquet")
    options = ("--dataset", "set", "--subset", "sums", "--steps", 1)
    outcome = train_on(*options, "--split", "train[:30]", "--eval-split", "test")
    assert re.fullmatch(r"30 to train on .* 5 held out", outcome.line("examples"))
    assert re.search(r"set \(dev\).*train", train_on(*options, "--split", "dev").cause)
