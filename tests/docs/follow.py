"""Follows a guide as its reader would, in an empty folder.

    python -m tests.docs.follow [--download] [PAGE...]

rewrites the guides' sample outputs from the product. Read the diff: the prose may need to follow.

Words after a code block's language, which Markdown does not show, say what to do with it:

    ```python file=model.py     Save it under that name.
    ```sh                       Run each line, but for those of pip and make. All must exit with 0.
    ```sh exit=1                The last line must exit with 1.
    ```sh download              It needs a model from the Hub, so run it only with --download.
    ```text                     All that the last command printed.
    ```text paragraphs=1,3      Only those paragraphs of it.
    ```text varies              Another library's kernels took part, and their bits depend on the
                                CPU. So each decimal's last digit may be off by one.
"""

import argparse
import io
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from decimal import Decimal
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest

from nnprec.cli import main
from tests.docs.pages import GUIDES, Block, blocks

_FIGURE = re.compile(r"(\d+\.\d+|\d+(?=%))")


def samples(page: Path, download: bool = False) -> list[tuple[Block, str]]:
    """Each sample output of the page, with what the product prints in its place."""
    with TemporaryDirectory() as folder, chdir(folder), patch.dict(os.environ):
        for variable in ("COLUMNS", "FORCE_COLOR"):
            os.environ.pop(variable, None)
        return list(_follow(page, download))


def agrees(block: Block, printed: str) -> bool:
    if "varies" not in block.marks:
        return block.text == printed
    shown, found = _FIGURE.split(block.text), _FIGURE.split(printed)
    figures = zip(map(Decimal, shown[1::2]), map(Decimal, found[1::2]), strict=True)
    return shown[::2] == found[::2] and all(
        abs(a - b) <= Decimal(1).scaleb(a.as_tuple().exponent) for a, b in figures
    )


def rewrite(page: Path, download: bool = False) -> None:
    lines = page.read_text(encoding="utf-8").splitlines(keepends=True)
    for block, printed in reversed(samples(page, download)):
        lines[block.lines] = [printed]
    page.write_text("".join(lines), encoding="utf-8")


def _follow(page: Path, download: bool) -> Iterator[tuple[Block, str]]:
    printed = None
    for block in blocks(page):
        if "file" in block.marks:
            Path(block.marks["file"]).write_text(block.text, encoding="utf-8")
        elif block.language == "sh":
            printed = _run_lines(block) if download or "download" not in block.marks else None
        elif block.language == "text" and printed is not None:
            yield block, _excerpt(printed, block.marks.get("paragraphs"))


def _excerpt(printed: str, numbers: str | None) -> str:
    paragraphs = printed.strip("\n").split("\n\n")
    if numbers:
        paragraphs = [paragraphs[int(number) - 1] for number in numbers.split(",")]
    return "\n\n".join(paragraphs) + "\n"


def _run_lines(block: Block) -> str:
    lines = [shlex.split(x, comments=True) for x in block.text.replace("\\\n", "").splitlines()]
    commands = [words for words in lines if words and words[0] not in ("pip", "make")]
    printed = ""
    for words in commands:
        wanted = int(block.marks.get("exit", 0)) if words is commands[-1] else 0
        status, printed, errors = _run(words)
        assert status == wanted, f"{shlex.join(words)} exits with {status}:\n{printed}{errors}"
    return printed


def _run(words: list[str]) -> tuple[int, str, str]:
    """In this process, since importing PyTorch takes seconds."""
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            _call(words)
            status = 0
        except SystemExit as ended:
            status = ended.code
        except AssertionError as failure:
            status = 1
            print(f"AssertionError: {failure}")  # the end of Python's traceback
    return status, out.getvalue(), err.getvalue()


def _call(words: list[str]) -> None:
    match words:
        case [*command, ">", file]:
            with Path(file).open("w", encoding="utf-8") as out, redirect_stdout(out):
                _call(command)
        case ["nnprec", *arguments]:
            main(arguments)
        case ["cat", file]:
            print(Path(file).read_text(encoding="utf-8"), end="")
        case ["python", *arguments]:
            with _importing_from_here(), patch("sys.argv", arguments):
                runpy.run_path(arguments[0], run_name="__main__")
        case [program, *_] if program == "cc" or program.startswith("./"):
            if not shutil.which("cc"):
                pytest.skip("there is no C compiler")
            done = subprocess.run(words, capture_output=True, text=True)
            print(done.stdout + done.stderr, end="")
            sys.exit(done.returncode)
        case ["pytest", *arguments]:
            with _importing_from_here():
                sys.exit(pytest.main([*arguments, "--capture=no", "-p", "no:faulthandler"]))
        case _:
            raise ValueError(f"cannot run {shlex.join(words)}")


@contextmanager
def _importing_from_here() -> Iterator[None]:
    try:
        with patch("sys.path", [str(Path.cwd()), *sys.path]):
            yield
    finally:
        for file in Path().glob("*.py"):  # another guide may have a file of the same name
            sys.modules.pop(file.stem, None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Rewrites the guides' sample outputs.")
    parser.add_argument("pages", nargs="*", type=Path, default=GUIDES)
    parser.add_argument("--download", action="store_true", help="also run the models of the Hub")
    options = parser.parse_args()
    for guide in options.pages:
        rewrite(guide.resolve(), options.download)
