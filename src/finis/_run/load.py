"""Finding the controllers that `FILE.py|MODULE[:NAME]` names."""

from __future__ import annotations

import atexit
import gc
import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from contextvars import ContextVar
from pathlib import Path
from types import ModuleType

from finis._base.errors import Error, InputError
from finis._run.serve import Runnable, is_runnable

# True while an author's module is being imported, when nothing may start to run.
loading: ContextVar[bool] = ContextVar("finis_loading", default=False)


def split(target: str) -> tuple[str, str | None]:
    """The file or module, and the NAME if there is one."""
    where, colon, name = target.rpartition(":")
    return (where, name) if colon and name.isidentifier() else (target, None)


def is_file(where: str) -> bool:
    return where.endswith(".py") or not all(part.isidentifier() for part in where.split("."))


def in_image(target: str) -> str:
    """The same target in an image whose working directory is a copy of this one."""
    where, name = split(target)
    if is_file(where):
        path = Path(os.path.relpath(where))
        where = path.name if path.parts[0] == ".." else path.as_posix()
    return f"{where}:{name}" if name else where


def load(target: str) -> list[Runnable]:
    """The module's top-level Controllers and Loops, alone or in lists; or those that NAME gives.

    NAME may also be a function that returns them. Raises `InputError`.
    """
    where, name = split(target)
    if is_file(where) and not Path(where).is_file():
        what = "is a folder" if where and Path(where).is_dir() else "does not exist"
        raise InputError(f"{where!r} {what}: name a Python file, or a module such as pkg.operator")
    # The command skips the collections at exit, but only those flush a file that this leaves open.
    atexit.register(gc.unfreeze)
    token = loading.set(True)
    try:
        module = _import_file(Path(where).resolve()) if is_file(where) else _import_module(where)
        values = [getattr(module, name, None)] if name else list(vars(module).values())
        if name and callable(values[0]):
            values = [values[0]()]
    except (Exception, SystemExit) as error:
        raise InputError(f"cannot load {where}: {_explain(error)}") from error
    finally:
        loading.reset(token)
    if found := _among(values):
        return found
    known = [key for key, value in vars(module).items() if _among([value])]
    if name and known:
        raise InputError(f"{where} has no Controller or Loop {name!r}; it has {', '.join(known)}")
    raise InputError(
        f"{target} has no Controller or Loop: assign one to a name at the top level, "
        f"or name a function that returns one, as in {where}:make"
    )


def _among(values: list[object]) -> list[Runnable]:
    flat = (x for value in values for x in (value if isinstance(value, list | tuple) else [value]))
    return list({id(value): value for value in flat if is_runnable(value)}.values())


def _import_module(name: str) -> ModuleType:
    # As `python -m` does.
    sys.path.insert(0, str(Path.cwd()))
    return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    # Under its own name where that is free, so that a sibling which imports it gets this module
    # and not a second copy. `operator.py` is the usual one whose name is not.
    name = path.stem
    if not name.isidentifier() or name in sys.modules or name in sys.stdlib_module_names:
        name = "__finis_main__"
    spec = importlib.util.spec_from_file_location(name, path)
    if spec is None or spec.loader is None:
        raise InputError("its name must end in .py")
    sys.path.insert(0, str(path.parent))
    # Dataclasses and msgspec look a class's module up here to resolve its annotations.
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _explain(error: BaseException) -> str:
    """What went wrong, and the last line of the author's own code that led there."""
    if isinstance(error, SyntaxError) and error.lineno:
        return f"{error.filename}, line {error.lineno}: {error.msg}"
    said = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    libraries = (
        "<",
        str(Path(__file__).parents[1]),
        *map(sysconfig.get_path, ("stdlib", "purelib")),
    )
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f"{own[-1].filename}, line {own[-1].lineno}: {said}" if own else said
