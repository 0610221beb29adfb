import pytest

VERSIONS = ("1.0.0", "1.10", "3.0.0")
FILES = {f"{version}/test-00000.csv": f"text,label\nof {version},1\n" for version in VERSIONS}
CARDS = {
    "no card": {},
    "only names": {
        "README.md": "---\nconfigs:\n" + "".join(f"- config_name: {v}\n" for v in VERSIONS) + "---"
    },
    "no configs": {"README.md": "---\ndataset_info:\n- config_name: 1.0.0\n---"},
}


@pytest.mark.parametrize("card", CARDS)
def test_configs_that_are_named_like_versions_are_not_merged(read, card):
    files = FILES | CARDS[card]
    assert "several configs (1.0.0, 1.10, 3.0.0); set config" in read.refusal(files)
    assert [read(files, config=version) for version in VERSIONS] == [[(f"of {v}", 1)] for v in VERSIONS]


def test_other_numbered_folders_are_merged_with_a_warning(read):
    files = {f"v2/{year}/rows.csv": f"text,label\nof {year},1\n" for year in (2024, 2025)}
    data = read.dataset(files)
    assert data.pin.rows == 2
    assert "v2/2024, v2/2025 are read as one table; set config" in data.warnings[0]
    assert read(files, config="2025") == [("of 2025", 1)]


def test_dates_and_the_folders_of_documents_are_no_configs(read):
    assert (
        len(read({f"{day}/rows.csv": f"text,label\nof {day},1\n" for day in ("24.01.05", "24.01.06")})) == 2
    )
    guides = {f"guide/{version}/start.txt": f"This is {version}." for version in ("v1", "v2")}
    assert read(guides, task="documents") == [("This is v1.", None), ("This is v2.", None)]
