import errno
import re
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from ofwjax.background import media, scene
from ofwjax.commands import main

FRAMES, TRUTH = map(np.stack, zip(*scene(80, 72, 96), strict=True))


@pytest.fixture
def background(monkeypatch, capsys, tmp_path):
    """Run the command in a scratch folder, and return its error, or else what it printed."""
    monkeypatch.chdir(tmp_path)

    def call(line):
        monkeypatch.setattr(sys, "argv", ["ofwjax", "background", *line.split()])
        with pytest.raises(SystemExit) as stop:
            main()
        printed = capsys.readouterr()
        assert not printed.err  # it is no terminal, so it gets no progress bar
        return stop.value.code or printed.out

    return call


def write_video(name, frames):
    with av.open(name, "w") as video:
        stream = video.add_stream("ffv1", 25, width=96, height=72, pix_fmt="bgr0")
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(frame)))
        video.mux(stream.encode())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def test_truth_for_some_frames_scores_alike_whether_or_not_the_file_states_a_count(background):
    Path("truth").mkdir()
    for number in range(41, 81):
        Image.fromarray(TRUTH[number - 1]).save(f"truth/gt{number:06}.png")
    printed = {}
    for name, frames in {"a.avi": FRAMES, "a.mkv": FRAMES, "cut.mkv": FRAMES[40:]}.items():
        write_video(name, frames)
        printed[name] = background(f"{name} --truth truth --out {name}.out").split("\n", 1)[1]
        assert printed[name].startswith("Scored 40 frames")
    assert printed["a.mkv"] == printed["a.avi"]
    assert float(re.search(r"F-measure (\S+)", printed["a.mkv"])[1]) > 0.9


def test_earlier_output_is_replaced_whole_or_not_at_all(background, monkeypatch):
    write_video("long.mkv", FRAMES)
    write_video("short.mkv", FRAMES[:40:-1])
    Path("cut.mkv").write_bytes(Path("short.mkv").read_bytes()[:-50_000])
    background("long.mkv --out a")
    Path("a/masks/000070_notes.png").write_text("the user's own")
    before = contents("a")

    assert "cut off" in background("cut.mkv --out a --overwrite")
    assert contents("a") == before

    close = media.SideBySide.close

    def fill_the_disk(writer):
        close(writer)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(media.SideBySide, "close", fill_the_disk)
        assert "No space left" in background("short.mkv --out a --overwrite")
    assert contents("a") == before

    background("short.mkv --out a --overwrite")
    background("short.mkv --out b")
    Path("a/masks/000070_notes.png").unlink()
    replaced, fresh = ({p.parts[1:]: data for p, data in contents(f).items()} for f in "ab")
    assert replaced == fresh


def test_with_nothing_to_replace_the_output_so_far_is_kept(background):
    write_video("a.mkv", FRAMES)
    Path("a.mkv").write_bytes(Path("a.mkv").read_bytes()[:-200_000])
    failed = int(re.search(r"Frame (\d+)", background("a.mkv --out a --overwrite"))[1])
    assert len(list(Path("a/masks").iterdir())) == failed - 1 > 40
    assert np.asarray(Image.open("a/background.png")).shape == FRAMES.shape[1:]


def test_masks_keep_their_frames_names_and_stale_ones_go(background):
    for folder, names in {"day": ["a1.png", "a2.bmp"], "night": ["b1.png", "b1.bmp"]}.items():
        Path(folder).mkdir()
        for name in names:
            Image.fromarray(FRAMES[0]).save(Path(folder, name))
    background("day --out a --two-pass --min-area 30")
    assert sorted(path.name for path in Path("a/masks").iterdir()) == ["a1.png", "a2.png"]
    Image.fromarray(TRUTH[0]).save("a/masks/mine.png")
    background("night --out a --overwrite")
    kept = sorted(path.name for path in Path("a/masks").iterdir())
    assert kept == ["b1.bmp.png", "b1.png.png", "mine.png"]
