import numpy as np
import pandas as pd
import pytest

from ofwjax.completion.gaps.reader import read_table

CELLS = [[1.5, np.nan], [np.nan, np.nan], [2.125, -3]]


def read(tmp_path, text, encoding="utf-8", **options):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return read_table(tmp_path / "t.csv", **options)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize(
    "text",
    [
        "Zeit,é,b\n1.1.24,1.5,\n2.1.24,,\n3.1.24,2.125,-3\n",
        "Plant 4, March\n\nZeit,é,b\n1.1.24,1.5,NA\n\n2.1.24,nan,-\n3.1.24,2.125,-3\n,,\n",
        "Plant;;;\r\n;;;\r\nZeit;é;b;\r\n1.1.24; 1,5 ;;\r\n2.1.24;#N/A;;\r\n3.1.24;2,125;-3;\r\n",
        'Zeit\té\tb\n1.1.24\t"1.5"\n2.1.24\n3.1.24\t2.125\t-3e0',
    ],
)
def test_files_as_people_save_them(tmp_path, text, encoding):
    table = read(tmp_path, text, encoding)
    assert list(table) == ["Zeit", "é", "b"] and list(table.Zeit) == ["1.1.24", "2.1.24", "3.1.24"]
    np.testing.assert_array_equal(table.iloc[:, 1:], CELLS)


@pytest.mark.parametrize("text", ["a,b\n1.5,\n,\n2.125,-3\n", "1.5,\n,\n2.125,-3\n"])
def test_without_labels_an_empty_row_is_a_round(tmp_path, text):
    np.testing.assert_array_equal(read(tmp_path, text), CELLS)


@pytest.mark.parametrize("cell", ["1,704.25", "1.704,25", "1 704,25", "1'704.25"])
def test_marked_thousands(tmp_path, cell):
    assert read(tmp_path, f"a;b\n{cell};1\n").a[0] == 1704.25


def test_an_index_and_a_time_in_numbers_are_no_series(tmp_path):
    table = read(tmp_path, ",Time (s),773869\n0,007,1.5\n1,008,\n")
    assert table.iloc[0].tolist() == ["0", "007", 1.5]


@pytest.mark.parametrize("name", ["t.xlsx", "t.parquet", "t.csv.gz"])
def test_other_formats(tmp_path, name):
    frame = pd.DataFrame([[1.5, np.nan], [2.0, 3.0]], columns=["a", "b"])
    write = {"xlsx": frame.to_excel, "parquet": frame.to_parquet, "gz": frame.to_csv}
    write[name.split(".")[-1]](tmp_path / name, index=False)
    pd.testing.assert_frame_equal(read_table(tmp_path / name), frame, check_column_type=False)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a,b\n1,2\n3,error\n5,6\n", "row 2, column b: 'error' is not a number"),
        ("a;b\n1,234;2\n3;4\n", "decimals or thousands"),
        ("101,205\n1.5,2.5\n", "--header or --no-header"),
        ("a,b\n1,2\n1,2,3\n4,5\n", "line 3"),
        ("a,b\n", "no rows"),
        ("day,a\n" + "1.1.24,2\n" * 9 + "Total,18\n", "row 10: the label 'Total'"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_the_option_settles_a_row_of_numbers(tmp_path):
    assert [len(read(tmp_path, "101,205\n1.5,2.5\n", header=h)) for h in (True, False)] == [1, 2]
