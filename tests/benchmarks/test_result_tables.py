from pathlib import Path

from beamzero.benchmarks.result_tables import MARKED_TABLE, PAGES, format_tables, read_results, replace_tables

ROOT = Path(__file__).parents[2]


def test_the_docs_hold_every_table_as_the_csv_files_give_it():
    by_name, pages = format_tables(ROOT / "docs" / "results"), [(ROOT / page).read_text("utf-8") for page in PAGES]
    assert {match[2] for page in pages for match in MARKED_TABLE.finditer(page)} == by_name.keys()
    assert [replace_tables(page, by_name) for page in pages] == pages, "run `make tables`"


def test_only_what_lies_between_the_markers_is_replaced():
    page = "before\n<!-- table a -->\n{}<!-- end table -->\nbetween\n<!-- table b -->\n{}<!-- end table -->\nafter\n"
    assert replace_tables(page.format("stale\n", ""), {"a": "one\n", "b": "two\n"}) == page.format("one\n", "two\n")


def test_the_gaps_in_the_csv_files_are_from_the_best_of_all_their_rows():
    for path in (ROOT / "docs" / "results").glob("*.csv"):
        cohort, (header, *lines) = read_results(path), path.read_text("utf-8").splitlines()
        best, column = cohort.get_best_objectives(), header.split(",").index("gap")
        for result, line in zip(cohort.results, lines, strict=True):
            assert abs(float(line.split(",")[column]) - (result.objective / best[result.case] - 1)) < 1e-9
