"""Puts a command's result in its place, whole or not at all, and leaves all other files alone."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import tempfile
import uuid
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tf_xopt.converter import signals

Move = tuple[Path, Path]
_ledgers: list[Path] = []  # folders with a link to each draft, for `sweeping`


@contextlib.contextmanager
def sweeping() -> Iterator[None]:
    """Ends by removing the drafts and temporary files of processes forked within it, however they died."""
    with tempfile.TemporaryDirectory(prefix="xopt") as name:
        _ledgers.append(Path(name))
        previous, tempfile.tempdir = tempfile.tempdir, name
        try:
            yield
        finally:
            tempfile.tempdir = previous
            for link in _ledgers.pop().glob(".xopt-new*"):
                shutil.rmtree(link.readlink(), ignore_errors=True)


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a name to write a file under, which then takes the place of `path`."""
    path = path.resolve()
    with _scratch_in(path.parent, path) as scratch:
        yield (draft := scratch / f"new{path.suffix}")
        if path.exists():
            shutil.copymode(path, draft)
        os.replace(draft, path)


@contextlib.contextmanager
def drafting(folder: Path) -> Iterator[Path]:
    """Gives a name to write a folder under, on the file system of the one that it is for."""
    folder = folder.resolve()
    with _scratch_in(folder if folder.exists() else folder.parent, folder) as scratch:
        yield scratch / "new"


@dataclass
class Merge:
    """Moves of files, which are named relative to their folder."""

    draft: Path
    folder: Path
    leaving: Sequence[Path] = ()
    coming: Sequence[Path] = ()
    left_out: Sequence[Path] = ()  # the draft's other files whose names are taken

    def carry_out(self) -> None:
        """Undoes all if a move fails, or a signal to stop arrives."""
        if not self.folder.exists():
            os.replace(self.draft, self.folder)
            return
        with signals.postponed() as received:
            aside = Path(tempfile.mkdtemp(dir=self.folder, prefix=".xopt-old"))
            moves = [(self.folder / name, aside / name) for name in self.leaving]
            moves += [(self.draft / name, self.folder / name) for name in self.coming]
            try:
                is_done = _move_all(moves, received)
            except BaseException:
                if not files_in(aside):  # else it has the only copy of something
                    shutil.rmtree(aside)
                raise
            shutil.rmtree(aside)
            if is_done:  # it is too late to stop
                received.clear()


def plan_merge(
    draft: Path, folder: Path, old: Sequence[Path], new: Sequence[Path], inputs: Collection[Path] = ()
) -> Merge:
    """How a draft's files move into the folder, where the parts `new` take the place of the parts `old`.

    Parts are files, named relative to their folder. The first one is what a reader opens first: it goes
    before the others and comes after them, so that a mixture of two results never loads. The draft's
    other files are added where their names are free.

    Raises ValueError if a file other than an old part would be lost, or one of the resolved paths `inputs`.
    """
    folder = folder.resolve()
    if not folder.exists():
        return Merge(draft, folder)
    drafted = [name for name in files_in(draft) if not _are_equal(draft / name, folder / name)]
    parts, staying = set(drafted).intersection(new), set(new).difference(drafted)
    leaving = [name for name in old if name not in staying]
    if leaving or parts:  # the parts that a reader opens first move, whatever they hold
        leaving = list(dict.fromkeys([*old[:1], *leaving]))
        parts.update(name for name in new[:1] if name in leaving)
    for name in leaving:
        if _is_behind_link(folder, name):
            raise ValueError(f"{folder / name} lies behind a link, so it is not replaced")
        if folder / name in inputs:
            raise ValueError(f"the input is linked to {folder / name}, so that is not replaced")
    blocked = [name for name in drafted if _is_blocked(folder, name, leaving)]
    for name in parts.intersection(blocked):
        raise ValueError(f"the result needs {folder / name}, and another file or a link is in the way")
    extras = [name for name in drafted if name not in parts and name not in blocked]
    coming = [*extras, *(name for name in reversed(new) if name in parts)]
    return Merge(draft, folder, leaving, coming, blocked)


def files_in(folder: Path) -> list[Path]:
    """All but the folders in a tree, relative to it. Links are listed and not followed."""
    found = (Path(at, name) for at, folders, names in os.walk(folder) for name in (*folders, *names))
    return sorted(path.relative_to(folder) for path in found if path.is_symlink() or not path.is_dir())


def _are_equal(a: Path, b: Path) -> bool:
    if a.is_symlink():
        return b.is_symlink() and a.readlink() == b.readlink()
    return b.is_file() and filecmp.cmp(a, b, shallow=False)


def _is_behind_link(folder: Path, name: Path) -> bool:
    return any((folder / parent).is_symlink() for parent in name.parents)


def _is_blocked(folder: Path, name: Path, leaving: Collection[Path]) -> bool:
    return (
        _is_behind_link(folder, name)
        or any((folder / parent).is_file() and parent not in leaving for parent in name.parents)
        or (os.path.lexists(folder / name) and name not in leaving)
    )


def _move_all(moves: Sequence[Move], stops: Collection[int]) -> bool:
    """Undoes all if one fails, or if `stops` is not empty by the end. Returns whether the moves stand."""
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            for parent in (parent for parent in reversed(target.parents) if not parent.exists()):
                parent.mkdir()
                undo.callback(parent.rmdir)
            os.replace(source, target)
            undo.callback(os.replace, target, source)
        if stops:
            return False
        undo.pop_all()
    return True


@contextlib.contextmanager
def _scratch_in(folder: Path, wanted: Path) -> Iterator[Path]:
    scratch = folder / f".xopt-new{uuid.uuid4().hex}"
    for ledger in _ledgers:  # first, so that there is no moment at which the folder is unlisted
        (ledger / scratch.name).symlink_to(scratch)
    try:
        scratch.mkdir(0o700)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(wanted)) from None
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch)
