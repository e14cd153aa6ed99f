"""Keeping a search's state on disk, so that it can go on after an interruption."""

import contextlib
import hashlib
import os
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import jax
import numpy as np
from jaxtyping import PyTree

SECONDS_BETWEEN_SAVES = 10.0
_MARK = "jaxhmm checkpoint"


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".jaxhmm-") as folder:
        draft = Path(folder) / "draft"
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


class Checkpoint:
    """Named pytrees of arrays, for the one problem that `identity` describes."""

    def __init__(self, path: str | os.PathLike[str], identity: PyTree):
        self.path, digest = Path(path), hashlib.sha256()
        for leaf in jax.tree.leaves(identity):
            digest.update(np.ascontiguousarray(leaf).reshape(-1).view(np.uint8).data)
        self._arrays: dict[str, Any] = {_MARK: np.array(digest.hexdigest())}
        if self.path.exists():
            self._arrays = self._read(digest.hexdigest())
        self._write()  # so that a path that cannot be written fails now, and not after the work

    def _read(self, digest: str) -> dict[str, Any]:
        try:
            with self.path.open("rb") as file:
                arrays = dict(np.lib.npyio.NpzFile(file, allow_pickle=False))
            is_same = arrays[_MARK] == digest
        except (zipfile.BadZipFile, KeyError, ValueError, EOFError):
            raise ValueError(f"{self.path} is no checkpoint. Choose another path.") from None
        if not is_same:
            raise ValueError(
                f"{self.path} is the checkpoint of another fit: the model, the data or an option "
                "differs. Delete it, or choose another path."
            )
        return arrays

    def _write(self) -> None:
        with replacing(self.path) as file:
            np.savez(file, **self._arrays)
        self._written = time.monotonic()

    def load(self, stage: str, fresh: PyTree) -> PyTree:
        """The state that was kept for a stage, or else the fresh one."""
        leaves, structure = jax.tree.flatten(fresh)
        kept = [self._arrays.get(f"{stage} {k}", leaf) for k, leaf in enumerate(leaves)]
        return jax.tree.unflatten(structure, kept)

    def _save(self, stage: str, state: PyTree) -> None:
        self._arrays |= {f"{stage} {k}": np.array(x) for k, x in enumerate(jax.tree.leaves(state))}
        self._write()

    @contextlib.contextmanager
    def keeping(self, stage: str) -> Iterator[Callable[[PyTree], None]]:
        """Gives a function to call with each new state. The last is saved, however it ends."""
        latest = []

        def keep(state: PyTree) -> None:
            latest[:] = [
                jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, state)
            ]
            if time.monotonic() - self._written > SECONDS_BETWEEN_SAVES:
                self._save(stage, state)

        try:
            yield keep
        finally:
            for state in latest:
                self._save(stage, state)


@contextlib.contextmanager
def resumed(
    checkpoint: Checkpoint | None, stage: str, fresh: PyTree
) -> Iterator[tuple[PyTree, Callable[[PyTree], None]]]:
    """The state to go on from, and a function to call with each new one."""
    if checkpoint is None:
        yield fresh, lambda _: None
        return
    with checkpoint.keeping(stage) as keep:
        yield checkpoint.load(stage, fresh), keep
