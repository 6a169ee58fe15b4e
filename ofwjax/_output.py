"""Output folders whose earlier contents are never replaced unasked."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory


def claim(folder: Path, names: Sequence[str], overwrite: bool, *inputs: Path | None) -> list[Path]:
    """The paths of these outputs in `folder`, if they may be written and none holds an input."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. The output needs a folder.")
    paths = [folder / name for name in names]
    if not overwrite and (taken := [path.name for path in paths if path.exists()]):
        raise FileExistsError(
            f"{folder} already holds {', '.join(taken)}. Choose another folder, or pass "
            "--overwrite (overwrite=True in Python)."
        )
    for source in filter(None, inputs):
        if any(source.resolve().is_relative_to(path.resolve()) for path in paths):
            raise ValueError(
                f"The output would replace the input, {source}. Choose another folder."
            )
    return paths


@contextmanager
def staged(folder: Path) -> Iterator[Path]:
    """A scratch folder, whose files move to the same places in `folder` if the block succeeds.

    The moves are renames within one file system, so a full disk cannot stop them halfway.
    """
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".ofwjax-", dir=folder) as name:
        scratch = Path(name)
        yield scratch
        files = sorted(path for path in scratch.rglob("*") if path.is_file())
        moves = {path: folder / path.relative_to(scratch) for path in files}
        for target in moves.values():
            target.parent.mkdir(parents=True, exist_ok=True)
            if target.is_dir():
                raise IsADirectoryError(f"{target} is a folder, so no output was replaced.")
        for path, target in moves.items():
            os.replace(path, target)
