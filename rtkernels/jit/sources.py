r"""A source file and all that it includes, read once, so that the bytes hashed are the bytes compiled.

NVRTC is never left to look for one of the user's files. Each include is resolved here, as a C++ compiler would resolve
it, and rewritten to name a text in memory, a header of known version (headers.py), or a file that can't exist.

Conditionals aren't evaluated. An include under `#if 0` is followed if its file exists, which at worst costs a needless
miss. Macros aren't expanded either: `#include CONFIG` is rewritten into a *question*, such as
`#include <rtkernels_asks/0/"\"c.h\"">` once NVRTC has expanded it. That names no file, so it shows up in NVRTC's log,
and `answer` supplies a header of that name which includes the real one.
"""

import copy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import xxhash

from rtkernels import settings
from rtkernels.jit import headers
from rtkernels.jit.scanner import Include, find_includes

_QUESTION_MACROS = b"""
#define $quote_(...) #__VA_ARGS__
#define $quote(...) $quote_(__VA_ARGS__)
#define $ask(site, ...) <$asks/site/$quote(__VA_ARGS__)>
#define $probe_(site, name) _Pragma($quote(message($quote($asks/site/name)))) __has_include(<$asks/site/name>)
#define $probe(site, ...) $probe_(site, $quote(__VA_ARGS__))
""".replace(b"$", b"rtkernels_")
_QUESTION = re.compile(r'(?:source file|message:) "(rtkernels_asks/(\d+)/"((?:\\.|[^"\\\n])*)")"')
_TRIGRAPHS = dict(zip(b"=/'()!<>-", b"#\\^[]|{}~", strict=True))
_IN_MEMORY = "/dev/null/"  # so that no file has such a name, and no header of NVIDIA's can ask for one by chance
_OWN_HEADERS = settings.CUDA_SRC / "include"


@dataclass(eq=False, repr=False)
class _File:
    name: str
    """Relative to the main file's folder or to an include folder, which keeps absolute paths out of the cache key."""
    number: int
    path: Path
    text: bytes
    next_folder: int
    """Where #include_next goes on among the include folders."""
    targets: "dict[Include, _Target]" = field(default_factory=dict)


_Target = _File | str | None
"""What an include names: a file that was read, a header of known version, or nothing."""


class Sources:
    def __init__(self, path: Path, include_dirs: Sequence[Path], trigraphs: bool = False) -> None:
        self._folders, self._trigraphs = (*include_dirs, _OWN_HEADERS), trigraphs
        self._files: dict[Path, _File] = {}
        self._names: set[str] = set()
        self._sites: dict[tuple[str, Include], tuple[int, _File]] = {}
        self._answers: dict[str, _Target] = {}
        self.hosted_headers: set[str] = set()
        """Those that are named, perhaps in dead code, and that only the hosted environment has."""
        self.needs_hosted = False
        """Whether a freestanding compile could succeed and yet be wrong, or outside its key."""
        self._main = self._add(path, path.name, 0)
        self.main = self._main.name
        self._read_below(self._main)
        for name in headers.CCCL_BEHIND_STANDARD:  # two versions of CCCL don't mix, so the user's own serves these too
            if any((folder / name).is_file() for folder in include_dirs):
                self._supply(name, self._main, Include("include", b"<%s>" % name.encode(), 0, 0))

    @property
    def computed(self) -> bool:
        """Whether macros name files, which then aren't read until `answer` is told their names."""
        return bool(self._sites)

    def copy(self) -> "Sources":
        """One whose answers leave this as it is."""
        other = copy.copy(self)
        other._files, other._sites, other._answers = dict(self._files), dict(self._sites), dict(self._answers)
        other._names, other.hosted_headers = set(self._names), set(self.hosted_headers)
        return other

    def answer(self, log: str) -> bool:
        """Resolve the computed includes that NVRTC met, and return whether any was new."""
        sites = {number: (file, include) for (_, include), (number, file) in self._sites.items()}
        known = len(self._answers)
        for question, site, escaped in _QUESTION.findall(log):
            if question not in self._answers and int(site) in sites:
                file, include = sites[int(site)]
                name = os.fsencode(re.sub(r"\\(.)", r"\1", escaped))
                name = re.sub(rb"^<\s*(.*?)\s*>$", rb"<\1>", name)
                self._supply(question, file, include._replace(name=name))
        return len(self._answers) > known

    @property
    def texts(self) -> dict[str, bytes]:
        """By name, with each include that names one of them rewritten to that name."""

        def rename(include: Include, target: _Target) -> bytes | None:
            return b'"%s"' % os.fsencode(target.name) if isinstance(target, _File) else None

        return {file.name: _rewritten(file, rename) + b"\n" for file in self._files.values()}

    def digests(self) -> dict[str, object]:
        """For the cache key: each text's hash by its name and, under "/", what the texts don't show."""
        digests: dict[str, object] = {name: xxhash.xxh3_128_hexdigest(text) for name, text in self.texts.items()}
        unseen: list[object] = [
            [file.name, include.start]  # it reads like an include of one of the texts, but is none
            for file in self._files.values()
            for include, target in file.targets.items()
            if not isinstance(target, _File) and os.fsdecode(include.name[1:-1]) in self._names
        ]
        for question, target in self._answers.items():  # the question may hold an absolute path
            unseen.append([question.split("/")[1], target.name if isinstance(target, _File) else [target]])
        return digests | {"/": unseen} if unseen else digests

    def for_compiler(self, hosted: bool) -> tuple[bytes, dict[str, bytes]]:
        """The source to give NVRTC, and its headers in memory."""
        texts = dict(headers.standard()) if hosted else {}
        for file in self._files.values():

            def redirect(include: Include, target: _Target, file: _File = file) -> bytes:
                if include.kind == "disarm":
                    return include.name
                if include.name:
                    return _header_name(target, include.name)
                site = self._sites[file.name, include][0]
                if include.kind == "__has_include":
                    return b"rtkernels_has_include_%d" % site
                return b"rtkernels_ask(%d, %s)" % (site, file.text[include.start : include.end])

            path = re.sub(rb'["\\]', rb"\\\g<0>", os.fsencode(os.path.normpath(file.path))).replace(b"\n", b"\\n")
            text = b'#line 1 "%s"\n%s\n' % (path, _rewritten(file, redirect))  # errors and line information name it
            replaced = hosted and file.path.parent == _OWN_HEADERS and file.path.name in texts
            texts[f"{_IN_MEMORY}{file.number}"] = b"" if replaced else text
        for question, target in self._answers.items():
            if target is not None:
                texts[question] = b"#include %s\n" % _header_name(target)

        # The main file is a header like the rest, so that an include cycle may lead back to it.
        lines = [b"#include <rtkernels/prelude.cuh>"] if hosted else []
        if self._sites:
            probe = b"#define rtkernels_has_include_%d(...) rtkernels_probe(%d, __VA_ARGS__)"
            lines += [_QUESTION_MACROS, *(probe % (site, site) for site in range(len(self._sites)))]
        return b"\n".join([*lines, b"#include %s\n" % _header_name(self._main)]), texts

    def _supply(self, header: str, includer: _File, include: Include) -> None:
        """Have a header of that name stand for what `include` names."""
        read = len(self._files)
        self._answers[header] = target = self._resolve(includer, include, computed=True)
        if isinstance(target, _File) and len(self._files) > read:
            self._read_below(target)

    def _add(self, path: Path, name: str, next_folder: int) -> _File:
        real = path.resolve()
        if real not in self._files:
            while name in self._names:  # two include folders hold the same relative path
                name = f"./{name}"
            text = path.read_bytes().removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").replace(b"\r", b"\n")
            if b"\0" in text:
                raise ValueError(f"{path} holds NUL bytes, so it is binary or UTF-16; save it as UTF-8")
            if self._trigraphs:
                text = re.sub(rb"\?\?([=/'()!<>-])", lambda found: bytes([_TRIGRAPHS[found[1][0]]]), text)
            self._names.add(name)
            self._files[real] = _File(name, len(self._files), path, text, next_folder)
        return self._files[real]

    def _read_below(self, top: _File) -> None:
        """Depth first, with a stack of its own, as includes may nest deeper than Python's calls."""
        stack: list[tuple[_File, Iterator[Include]]] = [(top, iter(find_includes(top.text)))]
        while stack:
            file, includes = stack[-1]
            if (include := next(includes, None)) is None:
                stack.pop()
            elif include.kind == "disarm":
                file.targets[include] = None
            elif not include.name:
                file.targets[include] = None
                self._sites.setdefault((file.name, include), (len(self._sites), file))
            else:
                known = len(self._files)
                file.targets[include] = target = self._resolve(file, include)
                if isinstance(target, _File) and len(self._files) > known:
                    stack.append((target, iter(find_includes(target.text))))

    def _resolve(self, includer: _File, include: Include, computed: bool = False) -> _Target:
        spelled = os.fsdecode(include.name[1:-1])

        def find(folder: Path, next_folder: int, prefix: str = "") -> _File | None:
            if not os.path.isfile(folder / spelled):
                return None
            name = os.path.basename(spelled) if os.path.isabs(spelled) else os.path.join(prefix, spelled)
            return self._add(folder / spelled, os.path.normpath(name), next_folder)

        def find_beside() -> _File | None:
            return find(includer.path.parent, 0, os.path.dirname(includer.name))

        first = includer.next_folder if include.kind == "include_next" else 0
        if include.name.startswith(b'"') and include.kind != "include_next" and (file := find_beside()):
            return file
        for index in range(first, len(self._folders)):
            if file := find(self._folders[index], index + 1):
                return file
        if headers.is_versioned(spelled):
            if not headers.FREESTANDING.fullmatch(spelled):
                self.hosted_headers.add(spelled)
                self.needs_hosted |= include.kind == "__has_include" or (headers.runtime()[0] / spelled).exists()
            return spelled
        for folder in headers.hosted()[0] or [headers.runtime()[0]]:
            if file := find(folder, len(self._folders)):
                return file
        return find_beside() if computed and include.kind == "include" else None


def _rewritten(file: _File, replace: Callable[[Include, _Target], bytes | None]) -> bytes:
    pieces, position = [], 0
    for include, target in file.targets.items():
        if (text := replace(include, target)) is not None:
            lost_lines = file.text.count(b"\n", include.start, include.end) - text.count(b"\n")
            pieces += [file.text[position : include.start], text, b"\\\n" * lost_lines]
            position = include.end
    return b"".join([*pieces, file.text[position:]])


def _header_name(target: _Target, spelled: bytes = b"") -> bytes:
    if isinstance(target, _File):
        return b"<%s%d>" % (_IN_MEMORY.encode(), target.number)
    if target is not None:
        return b"<%s>" % os.fsencode(target)
    return b"%srtkernels_missing/%s" % (spelled[:1], spelled[1:])


def readable(log: str) -> str:
    """NVRTC's log, with missing files named as the source names them."""
    log = re.sub(r'"rtkernels_asks/\d+/"(?:\\"|<)?(.*?)(?:\\"|>)?""', r'"\1"', log)
    return re.sub(r"rtkernels_ask\(\d+, (.*)\)|rtkernels_missing/", lambda found: found[1] or "", log)
