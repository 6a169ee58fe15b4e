"""Open a file of ratings, whether it is plain, compressed, a workbook or Parquet."""

import bz2
import gzip
import io
import lzma
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import charset_normalizer
import pandas as pd
import pyarrow.parquet

MAX_BYTES = 2**30

# pandas can decompress these too, but it cannot stop at a limit.
_OPENERS: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BAD_STREAM = (OSError, EOFError, BadZipFile, lzma.LZMAError, zlib.error, pyarrow.ArrowInvalid)
_BAD_ARCHIVE = (RuntimeError, KeyError, SyntaxError)  # a password, a missing part, broken XML


def load(path: Path) -> pd.DataFrame | bytes:
    """A Parquet file's table, or any other file's text in UTF-8 with Unix line ends."""
    _check_size(path, path.stat().st_size)
    try:
        suffix, file = _expanded(path)
        if suffix in (".parquet", ".pq"):
            info = pyarrow.parquet.read_metadata(file)
            size = sum(info.row_group(i).total_byte_size for i in range(info.num_row_groups))
            _check_size(path, max(size, 2 * info.num_rows * info.num_columns))
            return pd.read_parquet(file)
        if suffix in (".xlsx", ".xlsm"):
            return _sheet(path, file).encode()
    except (PermissionError, IsADirectoryError):
        raise
    except _BAD_STREAM + _BAD_ARCHIVE as error:
        raise ValueError(f"{path} cannot be opened: {error}. Save it again, as CSV.") from error
    encodings = ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_bytes(
        file.getvalue(), cp_isolation=encodings, threshold=1
    ).best()
    if text is None or b"\0" in (data := str(text).encode()):
        raise ValueError(
            f"{path} holds NUL bytes, or is not in UTF-8, UTF-16 or Windows-1252. Save it as CSV."
        )
    del file, text  # Each holds a copy of the whole file.
    return data.replace(b"\r\n", b"\n").replace(b"\r", b"\n")


def _check_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(
            f"{path} is over the limit of 1 GiB, uncompressed. Split it, and continue the model."
        )


def _choose(path: Path, names: list[str]) -> str:
    """The only file of an archive or sheet of a workbook, or else the one called ratings."""
    chosen = [name for name in names if Path(name).stem.casefold() == "ratings"] or names
    if len(chosen) != 1:
        raise ValueError(f"{path} must hold one table, not {names[:10]}. Save the ratings alone.")
    return chosen[0]


def _expanded(path: Path) -> tuple[str, io.BytesIO]:
    """The suffix and the contents of the file, once it is decompressed."""
    suffix, contents = path.suffix.lower(), io.BytesIO()
    if suffix == ".zip":
        with ZipFile(path) as archive:
            # Folders, and the hidden files that macOS adds, are not tables.
            names = [n for n in archive.namelist() if n[-1] != "/" and Path(n).name[0] != "."]
            source = archive.open(name := _choose(path, names))
    else:
        source = _OPENERS.get(suffix, open)(path, "rb")
        name = path.stem if suffix in _OPENERS else path.name
    with source:
        while contents.write(source.read(2**20)):
            _check_size(path, contents.tell())
    return Path(name).suffix.lower(), contents


def _sheet(path: Path, file: io.BytesIO) -> str:
    """The workbook's table as CSV, so that its titles and empty rows are treated as a CSV's are."""
    _check_size(path, sum(member.file_size for member in ZipFile(file).infolist()))
    sheets = pd.read_excel(
        file, None, header=None, dtype=object, na_filter=False, engine="openpyxl"
    )
    sheet = sheets[_choose(path, [name for name in sheets if sheets[name].shape[1] >= 3])]
    # A cell holds a float, so a longer integer was rounded and must not pass for an exact id.
    sheet = sheet.map(lambda x: f"{x:.15e}" if isinstance(x, int) and abs(x) >= 2**53 else x)
    return sheet.to_csv(header=False, index=False, lineterminator="\n")
