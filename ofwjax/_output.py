"""Output folders whose earlier contents are never replaced unasked."""

from collections.abc import Sequence
from pathlib import Path


def claim(folder: Path, names: Sequence[str], overwrite: bool) -> list[Path]:
    """The paths of these outputs in `folder`, if they may be written."""
    if folder.exists() and not folder.is_dir():
        raise NotADirectoryError(f"{folder} is a file. The output needs a folder.")
    paths = [folder / name for name in names]
    if not overwrite and (taken := [path.name for path in paths if path.exists()]):
        raise FileExistsError(
            f"{folder} already holds {', '.join(taken)}. Choose another folder, or pass "
            "--overwrite (overwrite=True in Python)."
        )
    return paths
