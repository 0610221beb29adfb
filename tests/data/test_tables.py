import bz2
import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

ROWS = [
    ("a café, and a good one", 1),
    ('"Great" is not the word', 0),
    ("NA", 1),
    ("null", 0),
    ('it is 5" long; it’s dull', 0),  # noqa: RUF001
    ("007", 1),
]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]


def table(header=("text", "label"), rows=ROWS, **dialect):
    saved = io.StringIO()
    csv.writer(saved, **{"lineterminator": "\n", **dialect}).writerows([header, *rows] if header else rows)
    return saved.getvalue()


def parquet():
    saved = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(OBJECTS), saved, row_group_size=4)
    return saved.getvalue()


RAW_TSV = "text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS)
LINES = "".join(json.dumps(row) + "\n" for row in OBJECTS)
FORMS = {
    "clean.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "pipes.csv": table(delimiter="|"),
    "tabs.csv": table(delimiter="\t"),
    "declared-separator.csv": "sep=^\n" + table(delimiter="^"),
    "all-quoted.csv": table(quoting=csv.QUOTE_ALL),
    "backslash-quotes.csv": table(quoting=csv.QUOTE_ALL, doublequote=False, escapechar="\\"),
    "quoted.tsv": table(delimiter="\t"),
    "stray-quotes.tsv": RAW_TSV,
    "bom.csv": table().encode("utf-8-sig"),
    "utf-16.csv": table().encode("utf-16"),
    "utf-16-no-bom.csv": table().encode("utf-16-be"),
    "excel-unicode.txt": table(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "windows-1252.csv": table().encode("cp1252"),
    "crlf.csv": table(lineterminator="\r\n"),
    "cr.csv": table(lineterminator="\r"),
    "title.csv": "Reviews, exported in May\nSentiment\n\n" + table(),
    "padded-title.csv": "Reviews,\n,\n" + table(),
    "title-and-other-names.csv": "Export;\n" + table(("Satz", "Wertung"), delimiter=";"),
    "no-header.csv": table(None),
    "no-header-title.csv": "# Exported in May\n# by Ada\n" + table(None),
    "no-header.tsv": RAW_TSV.partition("\n")[2],
    "no-header-label-first.csv": table(None, [row[::-1] for row in ROWS]),
    "no-header-with-ids.csv": table(None, [(i, *row) for i, row in enumerate(ROWS)]),
    "blank-rows.csv": "\n" + table().replace("\n", "\n\n,\n  \n"),
    "names.csv": table((" Sentence ", "LABEL ")),
    "spaces.csv": table(rows=[(f" {text} ", f" {label} ") for text, label in ROWS]),
    "pandas-index.csv": table(("", "text", "label"), [(i, *row) for i, row in enumerate(ROWS)]),
    "trailing-separators.csv": table(lineterminator=",,\n"),
    "joined.csv": table(rows=ROWS[:3]) + "\ufeff" + table(rows=ROWS[3:]),
    "UPPER.CSV": table(),
    "download": table(),
    "gzipped.csv.gz": gzip.compress(table().encode()),
    "bzipped.tsv.bz2": bz2.compress(RAW_TSV.encode()),
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "commas.jsonl": LINES.replace("\n", ",\n"),
    "lines.jsonl.gz": gzip.compress(("\ufeff" + LINES.replace("\n", "\r\n\r\n")).encode()),
    "array.json": json.dumps(OBJECTS, indent=2).encode("utf-16"),
    "wrapped.json": json.dumps({"version": 1.5, "data": OBJECTS, "tags": ["a"]}),
    "wrapped-otherwise.json": json.dumps({"version": 1, "reviews": OBJECTS}),
    "columns.json": json.dumps({key: [row[key] for row in OBJECTS] for key in ("text", "label")}),
    "pandas.json": json.dumps(
        {key: dict(enumerate(row[key] for row in OBJECTS)) for key in ("text", "label")}
    ),
    "pandas-split.json": json.dumps({"columns": ["text", "label"], "index": [], "data": ROWS}),
    "rows.parquet": parquet(),
    "rows.parquet.gz": gzip.compress(parquet()),
    "parquet-download": parquet(),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_rows_and_the_same_sample(read, name):
    assert read(FORMS[name], name) == ROWS
    sampled = [[s.inputs for s in read.dataset(FORMS[n], n, count=3).samples] for n in (name, "clean.csv")]
    assert sampled[0] == sampled[1]


@settings(max_examples=150, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.lists(
        st.text('ab ,;"\t\n\\é', min_size=1).map(lambda text: f"{text}z".strip()), min_size=1, max_size=6
    ),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_whatever_a_csv_writer_saves_is_read_back(read, texts, delimiter, quoting):
    rows = [(text, i % 2) for i, text in enumerate(texts)]
    assert read(table(rows=rows, delimiter=delimiter, quoting=quoting)) == rows


@pytest.mark.parametrize("delimiter", ["\t", ","])
def test_a_quote_that_closes_rows_later_swallows_none(read, delimiter):
    rows = [('"it opens here', 1), ("a plain row", 0), ('and closes here"', 1), ('"and this never does', 0)]
    for part in (rows, rows[:3]):
        assert read("".join(f"{a}{delimiter}{b}\n" for a, b in [("text", "label"), *part])) == part


def test_a_first_row_without_its_label_is_not_taken_for_a_header(read):
    assert read(table(None, [("so so", ""), *ROWS])) == [("so so", None), *ROWS]


def test_a_parquet_column_of_nanoseconds_is_no_obstacle(read):
    saved = io.BytesIO()
    columns = {"Satz": ["a fine film"], "at": pyarrow.array([1], pyarrow.timestamp("ns"))}
    pyarrow.parquet.write_table(pyarrow.table(columns), saved)
    assert read(saved.getvalue(), "a.parquet") == [("a fine film", None)]


def test_text_without_labels_keeps_its_commas(read):
    rows = [("well, yes", None), ("no", None), ("a, b, and c", None)]
    lines = "".join(f"{text}\n" for text, _ in rows)
    assert read(lines, "lines.txt") == read(f"text\n{lines}") == read(lines) == rows
    assert read(json.dumps([text for text, _ in rows]), "strings.json") == rows


def test_pairs_and_scores_are_found_with_decimal_commas_and_no_header(read):
    rows = [("a man, dancing", "he is dancing", 4.75), ("a dog runs", "cats, asleep", 0.5)]
    german = [(a, b, str(score).replace(".", ",")) for a, b, score in rows]
    for content in (
        table(None, rows),
        table(None, german, delimiter=";"),
        table(("Sentence 1", "Sentence 2", "Score"), german),
    ):
        assert read(content, task="similarity") == rows


def test_columns_are_chosen_by_name_or_position(read):
    content = "first one,second one,gold,label\nan old text,a new text,1,0\n"
    assert read(content, columns={"text": "Second_One", "label": "gold"}) == [("a new text", 1)]
    assert read(content, columns={"text": "1", "textPair": "2"}) == [("an old text", "a new text", 0)]


def test_what_was_detected_can_be_overruled(read):
    assert read("text\nsentence\n", header=False) == [("text", None), ("sentence", None)]
    assert read("my very own list of things\nfine\n", header=True) == [("fine", None)]
    assert read("fine~1\n", "rows.dat", format="CSV", delimiter="~") == [("fine", 1)]
    korean = "text,label\n정말 좋은 영화입니다,1\n".encode("cp949")
    assert read(korean, encoding="cp949") == [("정말 좋은 영화입니다", 1)]
    assert "is not valid utf-8" in read.refusal(korean, encoding="utf-8")


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        *(
            ("정말 좋은 영화입니다", "cp949"),
            ("очень хороший фильм", "cp1251"),
            ("πολύ καλή ταινία", "cp1253"),
        ),
        *(("it costs £5", "cp1252"), ("déjà vu", "cp1252"), ("SÃO JOÃO", "cp1252")),
    ],
)
def test_a_code_page_is_read_and_named_in_a_warning(read, text, encoding):
    data = read.dataset(f"text,label\n{text},1\n".encode(encoding))
    assert data.samples[0].inputs == {"text": text}
    assert f"is read as {encoding}; if wrong, set encoding" in data.warnings[0]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("text", ["un café très bon", "정말 좋은 영화입니다", "这是一部很好的电影"])
def test_a_row_from_windows_does_not_garble_the_rest_of_a_file(read, text, encoding):
    rows = [(f"{text} {number}", 1) for number in range(50)]
    assert read(table(rows=rows).encode(encoding) + b"it costs \xa35,0\n") == [*rows, ("it costs £5", 0)]


def test_control_characters_do_not_make_a_text_binary(read):
    assert read("text,label\n\x1b[31mdisk full\x1b[0m,0\n") == [("\x1b[31mdisk full\x1b[0m", 0)]
    assert read("text\x01label\nfine\x011\n", delimiter="\x01") == [("fine", 1)]


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16-le"])
def test_the_first_accent_may_be_in_the_last_row(read, encoding):
    rows = [*((f"{i} {'a plain row ' * 100}ends", 0) for i in range(300)), ("a good café", 1)]
    assert read(table(rows=rows).encode(encoding)) == rows


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        (table(), {"columns": {"text": "body"}}, 'no column "body" (it has: text, label); set columns.text'),
        (table(), {"columns": {"image": "text"}}, "columns.image does not apply to this model"),
        ("review,comment,label\na b,c d,1\n", {}, "could be the text (review, comment); set columns.text"),
        ("text,text,label\na b,c d,1\n", {}, "could be the text (text, text#2)"),
        ("a b,1,0\nc d,0,0\n", {}, "could be the label (2, 3); set columns.label"),
        ("id,label\n1,1\n", {}, 'no column "text"'),
        ('sentence1,sentence2,score\na,b,"1,234"\n', {"task": "similarity"}, 'line 2: "1,234" could have'),
        ("text,label\na,#DIV/0!\n", {}, 'line 2: column "label" holds the error #DIV/0!'),
        (table(), {"task": "similarity", "labelMap": {"a": 1}}, "need a model with classes"),
        (json.dumps(OBJECTS, indent=1), {"name": "a.jsonl"}, "set format: JSON"),
        ("text,label\n", {}, "has no rows"),
        ("", {}, "has no rows"),
        ("[]", {"name": "a.json"}, "has no rows"),
        ('[\n{"text": "a"},\n{"text" "b"}]', {"name": "a.json"}, "a.json line 3 is not valid JSON"),
        ('[{"text": "a"}', {"name": "a.json"}, "is not valid JSON"),
        (parquet()[:-9], {"name": "a.parquet"}, "is not valid Parquet"),
        (gzip.compress(table().encode())[:-9], {"name": "a.csv.gz"}, "is damaged or cut short"),
        (b"PK\x03\x04", {"name": "a.xlsx"}, "is not a readable workbook"),
        (bytes(99), {}, "is not a text file"),
        (table(), {"encoding": "klingon"}, 'the encoding "klingon" is unknown'),
        ("version https://git-lfs.github.com/spec/v1\n", {}, "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unclear_or_broken_file_names_the_cause_and_the_fix(read, content, options, message):
    assert message in read.refusal(content, **options)


def test_a_json_array_is_read_across_its_chunks(read):
    rows = [(f"row {i}" + "é\\" * (i * 997 % 40_000), i % 2) for i in range(40)]
    assert read(json.dumps([{"text": text, "label": label} for text, label in rows]), "a.json") == rows


def test_a_column_that_may_be_the_label_is_not_dropped_silently(read):
    data = read.dataset("text,stimmung\nso good,gut\nso bad,schlecht\n")
    assert [sample.label for sample in data.samples] == [None, None]
    assert "other columns (stimmung) is the label, set columns.label" in data.warnings[0]


def test_text_over_several_lines_is_not_split_at_a_comma(read):
    rows = [("positive", "a good film\nHowever, it is long"), ("negative", "dull")]
    assert read(table(("label", "text"), rows)) == [(rows[0][1], 1), ("dull", 0)]


@pytest.mark.parametrize(
    "content",
    [
        table(("text", "negative")),
        table(("text", "2024", "label"), [(text, 7, label) for text, label in ROWS]),
        "Exported,2024\nRows,6\n\n" + table(),
    ],
    ids=["a class's name", "a year", "figures in the title"],
)
def test_a_header_is_not_taken_for_data(read, content):
    assert read(content) == ROWS


def test_a_first_row_that_starts_with_a_columns_name_stays_data(read):
    assert read("review,positive\nso dull,negative\n") == [("review", 1), ("so dull", 0)]
    assert read("review,1\nso dull,0\n") == [("review", 1), ("so dull", 0)]


def test_the_paraphrase_corpus_is_read_with_its_own_header(read):
    content = "Quality\t#1 ID\t#2 ID\t#1 String\t#2 String\n1\t71\t12\ta b\tc d\n0\t13\t94\te f\tg h\n"
    assert read(content, "a.tsv", columns={"label": "1"}) == [("a b", "c d", 1), ("e f", "g h", 0)]


def test_class_names_beside_the_indices_outrank_them(read):
    content = "text,label,label_text\nso good,0,{}\nso bad,1,{}\n"
    assert read.labels(content.format("positive", "negative")) == [1, 0]
    assert read.labels(content.format("positive", "negative"), columns={"label": "label"}) == [0, 1]
    assert read.labels(content.format("gut", "schlecht")) == [0, 1]


@pytest.mark.parametrize(
    ("content", "warning", "answer"),
    [
        ("Great\nnot so good\nvery nice\n", "line 1 (Great) is taken for the header", {"header": False}),
        ("query,reply,label\nwho is it,it is me,1\n", "not reply; set", {"columns": {"text": "query"}}),
        ("text,label,split\na b,1,train\nc d,0,test\n", "is read whole", {"split": "test"}),
    ],
)
def test_a_guess_is_reported_until_the_manifest_settles_it(read, content, warning, answer):
    assert warning in read.dataset(content).warnings[0]
    assert read.dataset(content, **answer).warnings == []


def test_a_folder_of_texts_per_class_does_not_lose_its_labels_silently(read):
    texts = {"0/1.txt": "so dull", "1/2.txt": "so good"}
    assert "a folder of texts per class (0, 1); save them as a table" in read.refusal(texts)
    assert read(texts, format="Text") == [("so dull", None), ("so good", None)]
