import pandas as pd
import pytest

from ofwjax.completion import tables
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


def test_ids_that_were_saved_as_floats(tmp_path):
    assert read(tmp_path, "1.0,20.0,3.0\n").to_numpy().tolist() == [["1", "20", 3]]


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
        ("1,2,3,5,6\n1,2,3\n", "line 1"),
        ("user,item,rating,time\n1,2,3,4\n1,2,3,5\n1,2,3,soon\n", "line 4: the time 'soon'"),
        ("user,item,rating,date\n1,2,3,01/02/2024\n1,2,3,02/01/2024\n", "--day-first"),
        ("user,item,rating,date\n1,2,3,13/02/2024\n1,2,3,02/13/2024\n", "line 3.*day first"),
        ("user;item;rating\n1;2;1,234\n", "decimals or thousands"),
        ("a,b,c\n1,2,3\n", "--columns"),
        ("user,item,rating,score\n1,2,3,4\n", "could be any of"),
        ("user,item,rating\n", "no ratings"),
        ("", "empty"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        read(tmp_path, text)


def test_the_option_settles_ambiguous_dates(tmp_path):
    text = "user,item,rating,date\na,2,3,01/02/2024\nb,2,3,02/01/2024\n"
    orders = [list(read(tmp_path, text, day_first=first)["user"]) for first in (True, False)]
    assert orders == [["b", "a"], ["a", "b"]]


def test_a_huge_file_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(tables.MAX_BYTES + 1)
    with pytest.raises(ValueError, match="over the limit"):
        read_ratings(tmp_path / "big.csv")
