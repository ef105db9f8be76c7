"""What `-f` and `-k` point at, as UTF-8: files, folders, patterns, URLs and standard input."""

from __future__ import annotations

import glob
import io
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import IO

from finis._base.errors import InputError
from finis._base.yaml import utf8_pieces

_SUFFIXES = (".yaml", ".yml", ".json")
_MOST_BYTES = 256 << 20


def contents(sources: Iterable[str], recursive: bool) -> Iterator[tuple[str, bytes]]:
    """What to call each file in an error, and its text."""
    for source in dict.fromkeys(part for given in sources for part in _split(given)):
        if not source:
            raise InputError("-f is empty; give a file, a folder, or - for standard input")
        if source == "-":
            yield (
                "standard input",
                read_text(sys.stdin.buffer, "standard input") if sys.stdin else b"",
            )
        elif re.match("https?://", source):
            yield _download(source)
        else:
            yield from _on_disk(source, recursive)


def kustomized(folder: str) -> tuple[str, bytes]:
    """What kubectl, or else kustomize, makes of a kustomization."""
    tools = (["kubectl", "kustomize"], ["kustomize", "build"])
    tool = next((words for words in tools if shutil.which(words[0])), None)
    if tool is None:
        raise InputError("-k needs kubectl or kustomize, and neither is on PATH")
    shown = _without_login(folder)
    label = f"the output of `{' '.join(tool)} {shown}`"
    with subprocess.Popen(
        [*tool, "--", folder], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as process:
        assert process.stdout
        data = read_text(process.stdout, label)
    if process.returncode:
        raise InputError(f"{tool[0]} cannot build the kustomization {shown}; see its own messages")
    return label, data


def _split(source: str) -> list[str]:
    # kubectl splits at every comma, and so cannot read a file that has one in its name.
    return [source] if os.path.lexists(source) else source.split(",")


def _on_disk(source: str, recursive: bool) -> Iterator[tuple[str, bytes]]:
    # To kubectl and to shells `[^a]` is all but a. To Python it is a, or a caret.
    pattern = source.replace("[^", "[!")
    matches = [] if os.path.lexists(source) else sorted(glob.glob(pattern))  # noqa: PTH207
    try:
        for match in map(Path, matches or [source]):
            for path in _files(match, recursive) if match.is_dir() else [match]:
                with path.open("rb") as file:
                    if os.fstat(file.fileno()).st_size > _MOST_BYTES:
                        raise _too_large(str(path))
                    yield str(path), read_text(file, str(path))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or source}: {error.strerror}") from None


def _files(folder: Path, recursive: bool) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    found = []
    for parent, folders, names in os.walk(folder, onerror=fail):
        # Hidden ones are tools' own: .git, .github, an editor's lock file, macOS's ._name.yaml.
        folders[:] = [name for name in folders if recursive and not name.startswith(".")]
        visible = (name for name in names if not name.startswith("."))
        found += [Path(parent, name) for name in visible if name.lower().endswith(_SUFFIXES)]
    if not found:
        hint = "" if recursive else "; -R also reads the folders in it"
        raise InputError(f"there is no .yaml, .yml or .json file in {folder}{hint}")
    return sorted(found)


def _without_login(source: str) -> str:
    # Passwords and tokens hide in a URL's user and query parts.
    return re.sub(r"(?<=://)[^/]*@|[?#].*", "", source) if "://" in source else source


def _download(url: str) -> tuple[str, bytes]:
    import base64
    import http.client
    import urllib.error
    import urllib.request

    from yarl import URL

    label = _without_login(url)
    try:
        parts = URL(url)
        request = urllib.request.Request(str(parts.with_user(None)))
        if parts.user:
            login = base64.b64encode(f"{parts.user}:{parts.password or ''}".encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {login}")
        with urllib.request.urlopen(request, timeout=30) as reply:
            data = read_text(reply, label)
            if not reply.length:
                return label, data
            why = "the connection was lost"
    except InputError:
        raise
    except urllib.error.HTTPError as error:
        why = f"HTTP {error.code}"
    except OSError as error:
        why = str(getattr(error, "reason", error))
    except (ValueError, http.client.HTTPException):
        why = "it is no URL, or the answer is not HTTP"
    raise InputError(f"cannot download {label}: {why}")


def read_text(file: IO[bytes], label: str) -> bytes:
    text = io.BytesIO()
    for piece in utf8_pieces(iter(partial(file.read, 1 << 20), b"")):
        text.write(piece)
        if text.tell() > _MOST_BYTES:
            raise _too_large(label)
    # kubectl splits a file at `---` before it parses it, and so lets these two pass.
    data = text.getvalue()
    del text
    data = data.replace(b"\n\xef\xbb\xbf", b"\n")
    data = data.replace(b"\n---#", b"\n--- #")
    return b"--- #" + data[4:] if data.startswith(b"---#") else data


def _too_large(label: str) -> InputError:
    return InputError(f"{label} is over {_MOST_BYTES >> 20} MiB, which is too large for a manifest")
