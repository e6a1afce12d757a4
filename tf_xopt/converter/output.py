"""Puts a command's result in its place, whole or not at all, and leaves all other files alone."""

from __future__ import annotations

import contextlib
import filecmp
import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

Move = tuple[Path, Path]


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


def merge(
    draft: Path, folder: Path, old: Sequence[Path], new: Sequence[Path], inputs: Collection[Path] = ()
) -> list[Path]:
    """Moves a draft's files into the folder, where the parts `new` take the place of the parts `old`.

    Parts are files, named relative to their folder. The first one is what a reader opens first: it goes
    before the others and comes after them, so that a mixture of two results never loads. The draft's
    other files are added where their names are free. Returns those that were not, as the folder has its own.

    Raises ValueError, with nothing changed, if a file other than an old part would be lost, or one of the
    resolved paths `inputs`.
    """
    folder = folder.resolve()
    if not folder.exists():
        os.replace(draft, folder)
        return []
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
    aside = Path(tempfile.mkdtemp(dir=folder, prefix=".xopt-old"))
    try:
        _move_all([*((folder / n, aside / n) for n in leaving), *((draft / n, folder / n) for n in coming)])
    except BaseException:
        if not files_in(aside):  # else it has the only copy of something
            shutil.rmtree(aside)
        raise
    shutil.rmtree(aside)
    return blocked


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


def _move_all(moves: Sequence[Move]) -> None:
    """Undoes all if one fails."""
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            for parent in (parent for parent in reversed(target.parents) if not parent.exists()):
                parent.mkdir()
                undo.callback(parent.rmdir)
            os.replace(source, target)
            undo.callback(os.replace, target, source)
        undo.pop_all()


@contextlib.contextmanager
def _scratch_in(folder: Path, wanted: Path) -> Iterator[Path]:
    try:
        scratch = tempfile.TemporaryDirectory(dir=folder, prefix=".xopt")
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(wanted)) from None
    with scratch as name:
        yield Path(name)
