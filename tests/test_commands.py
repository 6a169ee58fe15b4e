import csv
import re
import sys
from fractions import Fraction

import av
import numpy as np
import pandas as pd
import pytest
from PIL import Image

from ofwjax.background import scene
from ofwjax.commands import main
from ofwjax.completion import RatingModel


@pytest.fixture
def ofwjax(monkeypatch, capsys, tmp_path):
    """Run the command in a scratch folder, and return its error, or else what it printed."""
    monkeypatch.chdir(tmp_path)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["ofwjax", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr().out
        return stop.value.code or printed

    return call


def test_complete_continue_and_recommend(ofwjax, tmp_path):
    rows = ["ann,tea,5,2", "ann,=gin(),1,1", "-5,tea,4,3"] * 20
    (tmp_path / "r.csv").write_text("\n".join(["user,item,rating,time", *rows]))
    printed = ofwjax("complete r.csv --batch-size 10 --out a")
    table = pd.read_csv("a/predictions.csv")
    assert list(table) == ["user", "item", "rating", "prediction"]
    assert list(table.item) == ["'=gin()"] * 20 + ["tea"] * 40 and table.user[59] == "-5"
    assert f"RMSE {np.sqrt(np.mean((table.rating - table.prediction) ** 2)):.4f}" in printed
    assert Image.open("a/learning_curve.png").width > 100

    before = (tmp_path / "a/model.npz").read_bytes()
    assert "--overwrite" in ofwjax("complete r.csv --out a")
    assert (tmp_path / "a/model.npz").read_bytes() == before
    ofwjax("complete r.csv --batch-size 10 --model a/model.npz --out a --overwrite")
    assert RatingModel.load("a/model.npz").ratings_seen == 120
    assert ofwjax("recommend a/model.npz -- -5").splitlines()[1].startswith("'=gin(),")

    (tmp_path / "r.csv").write_text("1,2,3\n1,2,x\n")
    assert "line 2" in ofwjax("complete r.csv --out b") and not (tmp_path / "b").exists()


def test_fill_and_continue(ofwjax, tmp_path):
    rng = np.random.default_rng(0)
    cells = np.sin(np.arange(300) / 2)[:, None] + rng.normal(0, 0.01, (300, 1)).round(3)
    cells[rng.random(cells.shape) < 0.2] = np.nan
    table = pd.DataFrame(
        {"date": pd.date_range("2024", periods=300).astype(str), "=a": cells[:, 0]}
    )
    for name, part in {"all": table, "first": table[:200], "rest": table[:199:-1]}.items():
        part.to_csv(f"{name}.csv", index=False)
    printed = ofwjax("fill all.csv --out a")
    ours, last = map(float, re.search(r"random: (\S+) \(the last value: (\S+)\)", printed).groups())
    assert ours < last / 2 and Image.open("a/filled.png").width > 100
    filled = pd.read_csv("a/filled.csv")
    assert list(filled) == ["date", "'=a"] and filled.date.equals(table.date)
    assert filled.iloc[:, 1].where(table["=a"].notna()).equals(table["=a"].rename("'=a"))
    assert filled.notna().all(axis=None)

    assert "--overwrite" in ofwjax("fill all.csv --out a")
    assert "replace the input" in ofwjax("fill a/filled.csv --out a --overwrite")
    ofwjax("fill first.csv --out b")
    ofwjax("fill rest.csv --filler b/filler.npz --out c")
    lines = [(tmp_path / folder / "filled.csv").read_text().splitlines() for folder in "ac"]
    assert lines[0][201:] == lines[1][:0:-1]  # The rest came newest first.


def test_a_full_disk_replaces_nothing_so_a_retry_learns_once(ofwjax, tmp_path, monkeypatch):
    def fill_the_disk(*_, **__):
        raise OSError(28, "No space left on device")

    (tmp_path / "r.csv").write_text("ann,tea,5\nbo,gin,1\n" * 30)
    ofwjax("complete r.csv --batch-size 10 --out m")
    before = {path: path.read_bytes() for path in (tmp_path / "m").iterdir()}
    again = "complete r.csv --batch-size 10 --model m/model.npz --out m --overwrite"
    for writer in "pandas.DataFrame.to_csv", "numpy.savez_compressed":
        with monkeypatch.context() as patch:
            patch.setattr(writer, fill_the_disk)
            assert "Nothing in m was replaced" in ofwjax(again)
        assert {path: path.read_bytes() for path in (tmp_path / "m").iterdir()} == before
    ofwjax(again)
    assert RatingModel.load("m/model.npz").ratings_seen == 120


@pytest.mark.parametrize("terminal", [False, True])
def test_only_a_terminal_gets_the_ratings_bar(ofwjax, tmp_path, monkeypatch, terminal):
    (tmp_path / "r.csv").write_text("ann,tea,5\n" * 60)
    with (
        (tmp_path / "errors").open("w", encoding="utf-8") as errors,
        monkeypatch.context() as patch,
    ):
        patch.setattr(errors, "isatty", lambda: terminal)
        patch.setattr(sys, "stderr", errors)
        ofwjax("complete r.csv --batch-size 10 --out a")
    assert bool((tmp_path / "errors").read_bytes()) == terminal


def test_running_out_of_memory_gives_a_message(ofwjax, tmp_path, monkeypatch):
    (tmp_path / "r.csv").write_text("ann,tea,5\n")
    monkeypatch.setattr(csv, "reader", lambda *_, **__: bytearray(2**62))
    assert "not enough memory" in ofwjax("complete r.csv --out a")


def test_background_scores_and_keeps_its_work_at_a_bad_frame(ofwjax, tmp_path):
    for folder in "in", "truth":
        (tmp_path / folder).mkdir()
    for number, (frame, mask) in enumerate(scene(90, 95, 127), 1):
        Image.fromarray(frame).save(f"in/f{number}.png")
        if number > 50:
            Image.fromarray(mask).save(f"truth/gt{number:03}.png")
    printed = ofwjax("background in --truth truth --fps 12 --out a")
    assert float(re.search(r"F-measure (\S+)", printed)[1]) > 0.9
    assert Image.open("a/background.png").size == (127, 95)
    assert "--overwrite" in ofwjax("background in --out a")
    assert "replace the input" in ofwjax("background a/masks --out a --overwrite")

    Image.new("RGB", (8, 8)).save("in/f71.png")
    assert "Frame 71 (f71.png) cannot be read: it is 8 x 8" in ofwjax(
        "background in --fps 12 --out b"
    )
    assert len(list((tmp_path / "b/masks").iterdir())) == 70
    with av.open("b/side_by_side.mp4") as video:
        assert (video.streams.video[0].average_rate, len(list(video.decode(video=0)))) == (12, 70)


def test_background_of_a_video_file_keeps_its_frame_rate(ofwjax):
    rate = Fraction(30000, 1001)
    with av.open("in.mp4", "w") as video:
        stream = video.add_stream("libx264", rate, width=64, height=48)
        for frame, _ in scene(20, 48, 64):
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        video.mux(stream.encode())
    assert "20 frames" in ofwjax("background in.mp4 --out a")
    with av.open("a/side_by_side.mp4") as video:
        assert float(video.streams.video[0].average_rate) == pytest.approx(float(rate))


@pytest.mark.slow
def test_the_generated_scene(ofwjax):
    assert float(re.search(r"F-measure (\S+)", ofwjax("background --out a"))[1]) > 0.9
