"""Saved models: `.npz` archives of plain arrays, with a format number and no pickle."""

import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jax
import numpy as np

from ofwjax._output import staged
from ofwjax._tree import PyTree

type Arrays = Mapping[str, Any]


def write(path: str | os.PathLike[str], arrays: Arrays, overwrite: bool) -> None:
    """Write the archive whole, or not at all."""
    path = Path(path)
    if path.exists() and not overwrite:
        raise FileExistsError(f"{path} exists. Pass overwrite=True to replace it.")
    with staged(path.parent) as scratch, (scratch / path.name).open("wb") as file:
        np.savez_compressed(file, **arrays)
        file.flush()
        os.fsync(file.fileno())  # Otherwise a power cut could leave the new name on no data.


@contextmanager
def reading(path: str | os.PathLike[str], what: str, key: str, latest: int) -> Iterator[Arrays]:
    """Open the archive of a `what`, whose format is at `key`. A missing array means damage."""
    try:
        with open(path, "rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            if 1 <= (version := int(arrays[key])) <= latest:
                yield arrays
                return
    except (KeyError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(f"{path} is damaged, or is not a {what} that ofwjax saved.") from error
    raise ValueError(
        f"{path} has format {version}, and this ofwjax reads up to {latest}. Upgrade it."
    )


def named(tree: PyTree) -> dict[str, Any]:
    """Return the tree's leaves by their paths, such as `fit.mean`."""
    return {
        jax.tree_util.keystr(path, simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(tree)
    }


def as_tree(arrays: Arrays, like: PyTree) -> PyTree:
    """Undo `named`."""
    return jax.tree.unflatten(jax.tree.structure(like), [arrays[name] for name in named(like)])


def from_json(array: np.ndarray) -> Any:
    """Undo `to_json`."""
    return json.loads(array.tobytes())


def to_json(value: Any) -> np.ndarray:
    """Return the value's JSON as an array of bytes."""
    return np.frombuffer(json.dumps(value).encode(), np.uint8)
