import errno

import numpy as np
import pytest

from ofwjax._output import staged
from ofwjax.completion import RatingModel


def contents(folder):
    """Every entry below the folder, hidden ones too, with a file's text."""
    return {
        path.relative_to(folder).as_posix(): path.is_file() and path.read_text()
        for path in folder.rglob("*")
    }


def test_staged_files_arrive_together_and_others_stay(tmp_path):
    for name in "a", "other":
        (tmp_path / name).write_text("old")
    with staged(tmp_path) as scratch:
        (scratch / "x/y").mkdir(parents=True)
        for name in "a", "x/y/b":
            (scratch / name).write_text("new")
        assert (tmp_path / "a").read_text() == "old"
    expected = {"a": "new", "other": "old", "x": False, "x/y": False, "x/y/b": "new"}
    assert contents(tmp_path) == expected


@pytest.mark.parametrize("error", [OSError, KeyboardInterrupt])
def test_a_failure_replaces_nothing_and_leaves_no_scratch(tmp_path, error):
    (tmp_path / "a").write_text("old")
    with pytest.raises(error), staged(tmp_path) as scratch:
        (scratch / "a").write_text("new")
        raise error
    assert contents(tmp_path) == {"a": "old"}


def test_a_folder_in_the_way_of_one_file_stops_all(tmp_path):
    (tmp_path / "a").write_text("old")
    (tmp_path / "b").mkdir()
    with pytest.raises(IsADirectoryError), staged(tmp_path) as scratch:
        for name in "a", "b":
            (scratch / name).write_text("new")
    assert contents(tmp_path) == {"a": "old", "b": False}


def test_a_model_is_saved_whole_or_not_at_all(tmp_path, monkeypatch):
    def fill_the_disk(file, **_):
        file.write(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "model.npz").write_text("old")
    monkeypatch.setattr(np, "savez_compressed", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        RatingModel().save(tmp_path / "model.npz", overwrite=True)
    assert contents(tmp_path) == {"model.npz": "old"}
