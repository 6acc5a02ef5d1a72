"""The optional packages, and how to get one that is missing."""

from importlib.util import find_spec

from nnprec.errors import UserError


def require(extra: str, purpose: str, place: str | None, package: str | None = None) -> None:
    if find_spec(package or extra) is None:
        hint = (
            f'in a clone, run: pip install ".[{extra}]"; '
            f'or run: pip install "nnprec[{extra}] @ git+URL", with the repository\'s URL'
        )
        raise UserError(f"{purpose} needs the {extra} extra", place=place, hint=hint)
