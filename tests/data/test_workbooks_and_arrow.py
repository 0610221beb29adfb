import io
import json

import openpyxl
import pyarrow
import pyarrow.ipc
import pytest

ROWS = [("a café, and a good one", 1), ('"Great"\nis not the word', 0), ("007", 1), ("12", 0), ("so dull", 0)]
SHEET = [("text", "label"), *ROWS[:3], (12, 0), ROWS[4]]


def workbook(hidden=(), **sheets):
    book, saved = openpyxl.Workbook(), io.BytesIO()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
    book.save(saved)
    return saved.getvalue()


def arrow(new=pyarrow.ipc.new_stream, rows=ROWS, names=None):
    table = pyarrow.Table.from_pylist([{"text": text, "label": label} for text, label in rows])
    if names:
        features = {"label": {"_type": "ClassLabel", "names": names}}
        table = table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})})
    saved = io.BytesIO()
    with new(saved, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return saved.getvalue()


FORMS = {
    "plain.xlsx": workbook(Reviews=SHEET),
    "download": workbook(Reviews=SHEET),
    "title.xlsx": workbook(Reviews=[("Reviews of May",), (), *SHEET]),
    "indented.xlsx": workbook(Reviews=[(), *((None, *row) for row in SHEET)]),
    "no-header.xlsx": workbook(Reviews=SHEET[1:]),
    "cover.xlsx": workbook(About=[("Exported by Ada",)], Reviews=SHEET, Empty=[]),
    "hidden.xlsx": workbook(["Old"], Reviews=SHEET, Old=SHEET[:2]),
    "stream.arrow": arrow(),
    "file.feather": arrow(pyarrow.ipc.new_file),
    "arrow-download": arrow(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows(read, name):
    assert read(FORMS[name], name) == ROWS


def test_rows_are_named_by_their_number_in_the_sheet(read):
    data = read.dataset(FORMS["indented.xlsx"], "a.xlsx")
    assert {s.inputs["text"]: s.origin for s in data.samples}["007"] == "a.xlsx row 5"


@pytest.mark.parametrize("name", ["a.xlsx", "download"])
def test_config_chooses_among_sheets(read, name):
    content = workbook(Train=SHEET[:2], Test=SHEET)
    assert "several sheets (Train, Test); set config" in read.refusal(content, name)
    assert read(content, name, config="test") == ROWS
    assert 'no sheet "dev" (it has: Train, Test)' in read.refusal(content, name, config="dev")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.xlsx", FORMS["plain.xlsx"][:-99], "is not a readable workbook"),
        ("a.xlsx", workbook(Empty=[]), "has no rows"),
        ("a.arrow", arrow()[:-40], "is not valid Arrow"),
        ("a.pkl", b"\x80\x04", "save it as CSV"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_is_named(read, name, content, message):
    assert message in read.refusal(content, name)


def test_a_workbook_beside_its_export_is_left_alone(read):
    assert read({"rows.xlsx": FORMS["plain.xlsx"], "rows.csv": "text,label\nfine,1\n"}) == [("fine", 1)]


def test_a_saved_data_set_gives_one_split_with_its_own_class_names(read):
    folder = {
        "dataset_dict.json": '{"splits": ["train", "test"]}',
        "train/data-00000-of-00001.arrow": arrow(rows=ROWS[:1]),
        "test/data-00000-of-00001.arrow": arrow(names=["positive", "negative"]),
        "test/cache-0123456789abcdef_00000_of_00002.arrow": arrow(rows=ROWS[:1]),
        "test/state.json": "{}",
        "test/dataset_info.json": "{}",
    }
    assert read(folder) == [(text, 1 - label) for text, label in ROWS]
