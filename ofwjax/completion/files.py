"""Open a file that holds a table, whether it is plain, compressed, a workbook or Parquet."""

import bz2
import gzip
import io
import lzma
import zlib
from pathlib import Path
from typing import IO, Any
from zipfile import BadZipFile, ZipFile

import charset_normalizer
import pandas as pd
import pyarrow.parquet

MAX_BYTES = 2**30

# pandas can decompress these too, but it cannot stop at a limit.
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BAD_STREAM = (ValueError, OSError, EOFError, BadZipFile, lzma.LZMAError, zlib.error)
_BAD_ARCHIVE = (RuntimeError, KeyError, SyntaxError)  # a password, a missing part, broken XML


def load(path: Path) -> pd.DataFrame | bytes:
    """A Parquet file's table, or any other file's text in UTF-8."""
    with path.open("rb") as file:
        try:
            _check_size(path.stat().st_size)
            return _contents(path, file)
        except _BAD_STREAM + _BAD_ARCHIVE as error:
            raise ValueError(f"{path} cannot be opened: {error}") from error


def _contents(path: Path, source: IO[bytes]) -> pd.DataFrame | bytes:
    if path.suffix.lower() == ".zip":
        archive = ZipFile(source)  # Folders, and the hidden files that macOS adds, are no tables.
        name = _choose([n for n in archive.namelist() if n[-1] != "/" and Path(n).name[0] != "."])
        path, source = Path(name), archive.open(name)
    elif opener := _OPENERS.get(path.suffix.lower()):
        path, source = Path(path.stem), opener(source)
    file = io.BytesIO()
    while file.write(source.read(2**20)):
        _check_size(file.tell())
    if path.suffix.lower() in (".parquet", ".pq"):
        info = pyarrow.parquet.read_metadata(file)
        size = sum(info.row_group(i).total_byte_size for i in range(info.num_row_groups))
        _check_size(max(size, 2 * info.num_rows * info.num_columns))
        return pd.read_parquet(file)
    if path.suffix.lower() in (".xlsx", ".xlsm"):
        _check_size(sum(member.file_size for member in ZipFile(file).infolist()))
        sheets = pd.read_excel(file, None, header=None, dtype=object, na_filter=False)
        wide = [name for name in sheets if sheets[name].shape[1] >= 3]
        sheet = sheets[_choose(wide or [name for name in sheets if sheets[name].size])]
        # A cell holds a float, so a longer integer was rounded and must not pass for an exact id.
        sheet = sheet.map(lambda x: f"{x:.15e}" if isinstance(x, int) and abs(x) >= 2**53 else x)
        return sheet.to_csv(header=False, index=False).encode()  # It may have titles, as a CSV may.
    allowed = ["utf_8", "utf_16", "cp1252"]
    text = charset_normalizer.from_bytes(file.getvalue(), cp_isolation=allowed, threshold=1).best()
    if text is None or "\0" in str(text):
        raise ValueError("it has NUL bytes, or is not UTF-8, UTF-16 or Windows-1252. Save as CSV.")
    if not str(text).strip():
        raise ValueError("it is empty.")
    return str(text).encode()


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError("it expands to over the limit of 1 GiB. Split it, and continue the model.")


def _choose(names: list[str]) -> str:
    """The only file of an archive or sheet of a workbook, or else the one called ratings."""
    chosen = [name for name in names if Path(name).stem.casefold() == "ratings"] or names
    if len(chosen) != 1:
        raise ValueError(f"it must hold one table, not {names[:10]}. Save that table alone.")
    return chosen[0]
