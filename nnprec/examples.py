"""The bundled example files. Importing this loads nothing heavy."""

from pathlib import Path

from nnprec.errors import UserError, nearest

_DEFAULT = "mlp"


def _files() -> dict[str, Path]:
    # A wheel carries the checkout's configs/ inside the package.
    package = Path(__file__).parent
    folder = next(f for f in (package / "configs", package.parent / "configs") if f.is_dir())
    files = sorted(folder.glob("*.yaml"), key=lambda file: (file.stem != _DEFAULT, file.stem))
    return {file.stem: file for file in files}


def example_names() -> dict[str, str]:
    """Each example's name, with the comment on its first line."""
    return {name: example_text(name).partition("\n")[0].lstrip("# ") for name in _files()}


def example_text(name: str | None = None) -> str:
    files = _files()
    file = files.get((name or _DEFAULT).lower().removesuffix(".yaml").replace("_", "-"))
    if file is None:
        hint = nearest(name or "", files) or f"the examples are {', '.join(files)}"
        raise UserError(f"unknown example '{name}'", hint=hint)
    return file.read_text(encoding="utf-8")
