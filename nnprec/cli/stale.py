"""After a command fails, an earlier run's report files must not pass for this run's."""

import re
from argparse import ArgumentParser
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from nnprec.errors import UserError
from nnprec.files import check_writable, write_atomically

_TITLE = "(Precision|Training) of "
# How each format of ours begins. Any other file is the user's.
_OPENINGS = {
    ".json": r'\{\s*"schema": \d+,\s*"name": ".*",\s*"samples": (\d+|null),\s*"seed": ',
    ".md": rf"## {_TITLE}.*\s+\*\*",
    ".csv": r"dtype,(name,)?layer,.*digits,",
    ".html": rf"(?s)\s*<!doctype html>.*default-src 'none'.*<title>{_TITLE}",
    ".xml": rf'<\?xml .*\s+<testsuites name="{_TITLE}|\Z',
}
_OPENING_BYTES = 4096


class Reports:
    """The `--report` files of a command line. The rest of the line need not be valid."""

    def __init__(self, arguments: Sequence[str]) -> None:
        parser = ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--report", action="append", nargs="?", default=[])
        known, others = parser.parse_known_args(arguments)
        self._before = {Path(name): _version(Path(name)) for name in known.report if name}
        self._others = [Path(name) for word in others for name in (word, *word.split("=", 1)[1:])]

    def withdraw(self, why: Sequence[str]) -> None:
        """Writes the error into each JUnit report, and removes earlier reports in other formats."""
        from nnprec.report.junit import JunitCase, JunitSuite, render

        for path, version in self._before.items():
            with suppress(OSError, UserError):  # must not hide the command's own error
                if path.exists() and (not _is_report(path) or self._may_be_input(path)):
                    continue
                if path.suffix.lower() == ".xml":
                    suite = JunitSuite("nnprec", [JunitCase("(runs)", errors=why)])
                    write_atomically(path, render("Precision of the model", [suite]))
                elif version and version == _version(path):
                    check_writable(path)
                    path.resolve().unlink()

    def _may_be_input(self, path: Path) -> bool:
        """Another argument names it, as `--baseline` does, or a YAML file names it as its data."""
        files = [other for other in self._others if _version(other) and other.is_file()]
        configs = (file for file in files if file.suffix.lower() in (".yaml", ".yml"))
        return any(map(path.samefile, files)) or (
            path.suffix.lower() == ".csv"
            and any(bytes(Path(path.name)) in config.read_bytes() for config in configs)
        )


def _version(path: Path) -> tuple[int, int] | None:
    """Changes when the file is written again. None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _is_report(path: Path) -> bool:
    opening = _OPENINGS.get(path.suffix.lower())
    if opening is None or not path.is_file():
        return False
    with path.open(encoding="utf-8", errors="replace") as file:
        return re.match(opening, file.read(_OPENING_BYTES)) is not None
