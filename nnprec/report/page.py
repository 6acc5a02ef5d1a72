"""A document as one HTML page that needs no other file and runs no script."""

import re
from base64 import b64encode

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from nnprec.report.document import Document, visible


def render(title: str, document: Document, unabridged: Document) -> str:
    environment = Environment(
        loader=PackageLoader("nnprec.report", ""),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
        undefined=StrictUndefined,
        finalize=lambda value: value if isinstance(value, Markup) else visible(str(value)),
    )
    environment.filters["kind"] = lambda block: type(block).__name__
    environment.filters["base64"] = lambda data: b64encode(data).decode()
    environment.filters["classes"] = lambda x: x.kind + " minor" * (x.optional or x.minor)
    environment.filters["breakable"] = _breakable
    template = environment.get_template("page.html")
    return template.render(title=title, document=document, unabridged=unabridged)


def _breakable(name: str) -> Markup:
    """A long name wraps between its parts."""
    return Markup("<wbr>").join(re.split(r"(?<=[./_])(?=\D)", visible(name)))
