import csv
import io

import numpy as np
import pandas as pd
import pytest

from ofwjax.completion.tables import read_ratings

EXPECTED = [["007", "Amélie", 2.0], ["NA", "b", 5.0], ["7", "a", 4.5]]


def read(tmp_path, text, encoding="utf-8", **options):
    path = tmp_path / "ratings.csv"
    path.write_bytes(text.encode(encoding))
    return read_ratings(path, **options)


@pytest.mark.parametrize(
    "text",
    [
        "userId,movieId,rating,timestamp\n7,a,4.5,30\n007,Amélie,2,9\nNA,b,5,10\n",
        "7\ta\t4.5\t30\n007\tAmélie\t2\t9\nNA\tb\t5\t10",
        "7::a::4.5::30\n007::Amélie::2::9\nNA::b::5::10\n",
        "Ratings, March;;\r\n\r\nRATING;User ID;Item\r\n2,0; 007 ;Amélie\r\n;;\r\n"
        "5;NA;b\r\n4,5;7;a\r\n\r\n",
        "My user item rating 5\nuser,item,rating,time\n007,Amélie,2,\nNA,b,5,\n7,a,4.5,\n",
        "My ratings\n007,Amélie,2\nNA,b,5\n7,a,4.5\n",
        'user,item,note,score,date\n7,a,"x,\ny",4.5,13/02/2024\n'
        "007,Amélie,,2,02/01/2024\nNA,b,,5,01/02/2024\n",
        "user,item,rating,time\n7,a,4.5,1 Mar 2024\n"
        "007,Amélie,2,2024-01-02\nNA,b,5,2024-02-01T10:00Z\n",
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_files_as_people_save_them(tmp_path, text, encoding):
    assert read(tmp_path, text, encoding).iloc[:, :3].to_numpy().tolist() == EXPECTED


@pytest.mark.parametrize(
    ("text", "columns"),
    [
        ("Plays\nItem;User\n3;1\n4;2\n", None),
        ("1\t3\n2\t4\n", None),
        ("user,item,date\n2,4,2024-02-01\n1,3,2024-01-01\n", None),
        ("who,what,grade,when\n2,4,A,9\n1,3,B,8\n", ["who", "what", "", "when"]),
    ],
)
def test_a_table_of_only_users_and_items(tmp_path, text, columns):
    table = read(tmp_path, text, columns=columns).drop(columns="time", errors="ignore")
    assert table.to_dict("list") == {"user": ["1", "2"], "item": ["3", "4"]}


def test_a_column_that_could_be_the_rating_is_not_dropped(tmp_path):
    with pytest.raises(ValueError, match="Without ratings, write USER,ITEM"):
        read(tmp_path, "user,item,grade\n1,2,3\n")


def test_ids_that_were_saved_as_floats(tmp_path):
    assert read(tmp_path, "1.0,20.0,3.0\n").to_numpy().tolist() == [["1", "20", 3]]


def test_a_table_that_numpy_saved(tmp_path):
    np.savetxt(tmp_path / "r.txt", [[1, 20, 3.5, 9], [2, 30, 4, 8]], header="user item rating time")
    assert read_ratings(tmp_path / "r.txt").to_numpy().tolist() == [
        ["2", "30", 4, 8],
        ["1", "20", 3.5, 9],
    ]


def test_parquet_and_unusual_names(tmp_path):
    pd.DataFrame(EXPECTED, columns=["who", "what", "how"]).to_parquet(tmp_path / "r.parquet")
    assert (
        read_ratings(tmp_path / "r.parquet", ["who", "what", "how"]).to_numpy().tolist() == EXPECTED
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("user,item,rating\n\n1,2,3\n1,2,good\n", "line 4: the rating 'good' is not a finite"),
        ('user,item,rating\n1,"a\nb",3\n1,2,inf\n', "line 4: the rating 'inf'"),
        ("1,2,bad\n1,2,3\n", "line 1: the rating 'bad'"),
        ("1,2\n1,2,3\n", "line 1: the rating is missing"),
        ("title\nuser,item,rating\n,2,3\n", "line 3: the user is missing"),
        ("user,item,rating\n1,2,3\n1,2,3,5\n", "line 3: there are more than 3"),
        ("user,item,rating\n1,2,3\n1,2,3,5,6\n", "line 3"),
        ("1,2,3,5,6\n1,2,3\n", "no header, add one"),
        ("0,1,2\n7,50,4\n", r"columns in \['0', '1', '2'\]"),
        ('user,item,rating\n1,a,3\n2,"Weird Al" Y,4\n', "line 3: a quote"),
        ("user,item,rating,time\n1,2,3,4\n1,2,3,5\n1,2,3,soon\n", "line 4: the time 'soon'"),
        ("user,item,rating,date\n1,2,3,01/02/2024\n1,2,3,02/01/2024\n", "--day-first"),
        ("user,item,rating,date\n1,2,3,13/02/2024\n1,2,3,02/13/2024\n", "line 3.*day first"),
        ("user;item;rating\n1;2;1,234\n", "decimals or thousands"),
        ("a,b,c\n1,2,3\n", "--columns"),
        ("user,item,rating,score\n1,2,3,4\n", "could be any of"),
        ("user,item,rating\n", "no ratings"),
        ("", "empty"),
        ("title\nuser,item,rating\n1,2,3,,5\n", "line 3: there are more than 3"),
        ('user,item,rating\n1,"Great Shows,3\n2,b,4\n3,Single 12",5\n', "line 2: a quote"),
        ('user,item,rating\n1,a,3\n2,"b,4\n', "line 3: a quote"),
        ("0,7,50,4\n1,7,51,3\n2,8,50,5\n", "row numbers. Add a header"),
        ("1,7,50,400\n2,7,51,3\n3,8,50,5\n", "row numbers"),
        ("90,7,50,4.5\n4,7,51,3\n17,8,50,5\n", "row numbers"),
        ("90,7,500,400\n4,7,51,3\n17,8,50,5\n", "row numbers"),
        ("0,7,50,4,99\n1,7,51,3,98\n", "no header, add one"),
        ("0,ann,tea,4\n1,bo,gin,3\n", "no header, add one"),
        ("user,item,rating\n1,2,3\n1.23457E+18,2,3\n", "line 3: the user .* lost its last"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_the_option_settles_ambiguous_dates(tmp_path):
    text = "user,item,rating,date\na,2,3,01/02/2024\nb,2,3,02/01/2024\n"
    orders = [list(read(tmp_path, text, day_first=first)["user"]) for first in (True, False)]
    assert orders == [["b", "a"], ["a", "b"]]


@pytest.mark.parametrize(
    "name", ["runtime", "watch_time", "sentiment", "release_date", "candidate_id", "Times Played"]
)
def test_a_name_that_only_contains_time_or_date_is_not_the_time(tmp_path, name):
    table = read(tmp_path, f"user,item,rating,{name}\na,x,1,9\nb,x,2,3\n")
    assert list(table) == ["user", "item", "rating"] and list(table.user) == ["a", "b"]


@pytest.mark.parametrize(
    "name", ["Date Rated", "rating_date", "unixReviewTime", "timestamp_ms", "Time (UTC)", "ratedAt"]
)
def test_names_of_the_time(tmp_path, name):
    table = read(tmp_path, f"user,item,runtime,rating,{name}\na,x,1,1,9\nb,x,2,2,3\n")
    assert list(table.user) == ["b", "a"]


@pytest.mark.parametrize("separator", ["\t", "::", "|"])
@pytest.mark.parametrize(
    "items",
    [
        ['"Great Shows', "b", "c", 'Single 12"', "e"],
        ['"Great Shows', 'Single 12"'],
        ["a", '"Never closed', "c"],
        ['"Weird Al" Yankovic', '"Heroes"'],
    ],
)
def test_stray_quotes_are_text(tmp_path, separator, items):
    text = "".join(f"u{separator}{item}{separator}4\n" for item in items)
    assert list(read(tmp_path, text).item) == items


def test_stray_quotes_in_an_unused_column_swallow_no_rows(tmp_path):
    text = 'user\titem\trating\treview\na\tx\t1\t"Good\nb\tx\t2\tok\nc\tx\t3\ta 12"\n'
    assert list(read(tmp_path, text).user) == ["a", "b", "c"]


@pytest.mark.parametrize("separator", ["\t", ",", "|"])
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
def test_proper_quotes_enclose_fields(tmp_path, separator, quoting):
    items = ['"Great Shows', "a\tb, c|d", 'Single 12"']
    frame = pd.DataFrame({"user": "u", "item": items, "rating": 4, "review": "a, b\nc, d, e, f"})
    assert list(read(tmp_path, frame.to_csv(sep=separator, quoting=quoting)).item) == items


@pytest.mark.parametrize("separator", ["\t", ",", "|", "::", " "])
def test_spaces_around_quoted_fields_are_padding(tmp_path, separator):
    text = '"rating" ; "user"  ; "item" \n4 ; "ann"  ; "Heat, The" \n'.replace(";", separator)
    assert read(tmp_path, text).to_numpy().tolist() == [["ann", "Heat, The", 4]]


def test_a_field_over_the_limit_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"line 2: .* too long .*131072"):
        read(tmp_path, "user,item,rating,review\n1,2,3," + "x" * 131_073)


def test_a_header_of_numbers_can_be_named(tmp_path):
    table = read(tmp_path, "0,1,2\n7,50,4\n", columns=["0", "1", "2"])
    assert table.to_numpy().tolist() == [["7", "50", 4]]


def test_users_that_count_up_beside_real_times_are_users(tmp_path):
    assert list(read(tmp_path, "0,7,4,964982703\n1,7,3,964982701\n").user) == ["1", "0"]


def test_an_index_in_a_frame_without_names_is_refused():
    with pytest.raises(ValueError, match="row numbers"):
        read_ratings(pd.DataFrame([[0, 7, 50, 4], [1, 7, 51, 3]]))


def with_times(times):
    """A file whose users are the ranks of these ascending times, with the rows reversed."""
    rows = [f"{rank};x;3;{time}\n" for rank, time in enumerate(times.split("|"))]
    return "user;item;rating;time\n" + "".join(reversed(rows))


@pytest.mark.parametrize(
    "times",
    [
        "2023.09|2023.10|2024.01",
        "202312|202401",
        "45290|45306.5",
        "11/2023|12-2023|1/2024",
        "Nov 2023|January 2024",
        "2023-11|2024-01",
        "20231230|20240101",
        "99/12/31|24/01/15|24/02/01",
        "12/31/99|1/15/24 9:00 AM|1/15/24 1:00 PM",
        "31.12.99|15.01.2024|2024-01-16|17.1.24, 10:00",
        "Sat 13/01/2024|Thu 01/02/2024|09:00 02/02/2024",
        "31-Dec-23|15-Jan-24",
        "2024-01-01T12:00+05:00|2024-01-01T08:00|2024-01-01T04:00-05:00|2024-01-01 10:00",
        "13/01/2024 12:00 +0500|13/01/2024 08:00",
        "Mon Jan 15 2024 10:00:00 GMT+0100|Mon Jan 15 2024 09:30:00 GMT+0000",
        "0.5|1.25|10.125|1e3",
        "1700000000000000001|1700000000000000002",
        "964.982.703|1.445.714.980",
    ],
)
def test_times_in_any_spelling_give_the_same_order(tmp_path, times):
    users = list(read(tmp_path, with_times(times)).user)
    assert users == [str(rank) for rank in range(len(users))] and len(users) > 1


def test_month_dot_year_that_pandas_took_for_floats_is_refused():
    frame = pd.read_csv(io.StringIO(with_times("10.2000|10.2020|11.2023|01.2024")), sep=";")
    with pytest.raises(ValueError, match="a number or a date"):
        read_ratings(frame)


@pytest.mark.parametrize(
    ("times", "message"),
    [
        ("23/12/30|24/01/15", "day or the year first"),
        ("10.2020|11.2023|12.2023|01.2024", "a number or a date"),
        ("11,2023|1,2024", "a number or a date"),
        ("30122023|1012024|15012024", "a number or a date"),
        ("11.23|12.23|01.24", "a number or a date"),
        ("31.01|01.02", "a number or a date"),
        ("2023.9|2023.10", "a number or a date"),
        ("122023|012024", "a number or a date"),
        ("301223|150124", "a number or a date"),
        ("Dec-23|Jan-24", "with a year"),
        ("12/23|01/24", "with a year"),
        ("999|1,001", "decimals or thousands"),
        ("13/01/2024|31/02/2024", "line 2: .* not a date"),
    ],
)
def test_times_whose_order_is_open_are_refused(tmp_path, times, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, with_times(times))


def test_the_option_settles_two_digit_years(tmp_path):
    table = read(tmp_path, with_times("30/12/23|15/01/24"), day_first=True)
    assert list(table.time.dt.year) == [2023, 2024]


def test_each_id_has_one_spelling(tmp_path):
    users = ["3.0", "guest", "3", "3.000000e+00", "03", "3.5", f"{2**63 + 1}.0", "Zoe\u0308"]
    table = read(tmp_path, "user,item,rating\n" + "".join(f"{user},x,1\n" for user in users))
    assert list(table.user) == ["3", "guest", "3", "3", "03", "3.5", str(2**63 + 1), "Zo\u00eb"]


@pytest.mark.parametrize("id_", [np.float64(2**53), np.float32(2**24)])
def test_a_float_that_lost_an_ids_digits_is_refused(id_):
    with pytest.raises(ValueError, match=r"row 1: the user .* lost its last digits"):
        read_ratings(pd.DataFrame({"user": np.array([id_]), "item": 1, "rating": 3}))


def test_symbols_in_utf_8_are_not_taken_for_windows_1252(tmp_path):
    assert list(read(tmp_path, "user,item,rating\n5,℃µ㎡№,4\n").item) == ["℃µ㎡№"]


def test_lines_are_counted_across_chunks(tmp_path):
    with pytest.raises(ValueError, match="line 70004: the rating 'x'"):
        read(tmp_path, 'user,item,rating\n1,"a\nb",3\n' + "1,2,3\n" * 70_000 + "1,2,x\n")
