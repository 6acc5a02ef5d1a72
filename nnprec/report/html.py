"""A document as HTML: a fragment for a notebook, or a whole page."""

import re
from base64 import b64encode
from html import escape

from nnprec.report.document import (
    Abridged,
    Answer,
    Block,
    Bullets,
    Cell,
    Column,
    Document,
    Gallery,
    Heading,
    Notice,
    Paragraph,
    TableBlock,
    Tone,
    visible,
)

# Legible on light pages and on dark ones.
_COLOURS: dict[Tone, str] = {
    "plain": "#3b82c4",
    "quiet": "#7d8590",
    "good": "#2c974b",
    "warning": "#b8860b",
    "bad": "#e5484d",
}
_NO_MATHS = "tex2jax_ignore mathjax_ignore"  # or Jupyter would typeset a name between two $


def fragment(document: Document) -> str:
    """For a notebook. Styles are attributes, so none leaks, and text takes the page's colours."""
    blocks = "\n".join(filter(None, map(_block, document)))
    return f'<div class="{_NO_MATHS}" style="max-width:60em;line-height:1.4">\n{blocks}\n</div>'


def _block(block: Block) -> str:
    match block:
        case Answer(text, tone):
            return _marked(_tag("b", _text(text)), tone)
        case Heading(text, detail):
            heading = _tag("b", _text(text)) + _text(detail and f": {detail}")
            return _tag("div", heading, "margin:1em 0 .3em")
        case Paragraph(text):
            return _tag("div", _text(text), "margin:.6em 0")
        case Bullets(items):
            return _tag("ul", "".join(_tag("li", _text(item)) for item in items), "margin:0")
        case Notice(tag, tone, title, lines, options):
            parts = [_tag("b", _text(f"{tag}: {title}")), *map(_text, lines)]
            if options:
                parts.append(_tag("code", _text(" ".join(options))))
            return _marked("<br>".join(parts), tone)
        case TableBlock(columns):
            titles = "".join(_cell("th", x, Cell(x.title)) for x in columns)
            rows = ("".join(map(_cell, ["td"] * len(row), columns, row)) for row in block.rows)
            body = _tag("tbody", "".join(_tag("tr", row) for row in rows))
            table = _tag("table", _tag("thead", _tag("tr", titles)) + body, "margin:.3em 0")
            return _tag("div", table, "overflow-x:auto")
        case Abridged():
            hint = "print(report.to_text(everything=True)) shows every layer, finding and setting."
            return _tag("div", hint, f"margin:.6em 0;color:{_COLOURS['quiet']}")
        case Gallery():
            return ""


def _cell(name: str, column: Column, cell: Cell) -> str:
    style = f"padding:.15em .6em;text-align:{'right' if column.kind == 'number' else 'left'}"
    if cell.tone != "plain":
        style += f";color:{_COLOURS[cell.tone]}"
    if cell.bar:
        style += f";background:linear-gradient(90deg,{_COLOURS['plain']}55 {cell.bar:.1%},#0000 0)"
    return _tag(name, _text(cell.text), style)


def _marked(content: str, tone: Tone) -> str:
    style = f"margin:.5em 0;padding-left:.7em;border-left:4px solid {_COLOURS[tone]}"
    return _tag("div", content, style)


def _tag(name: str, content: str, style: str = "") -> str:
    attribute = f' style="{style}"' if style else ""
    return f"<{name}{attribute}>{content}</{name}>"


def _text(text: str) -> str:
    """JupyterLab's own search for maths stops at an element's edge, so each $ gets one."""
    return escape(visible(text)).replace("$", "<span>$</span>")


def page(title: str, document: Document, unabridged: Document) -> str:
    """It needs no other file, and runs no script."""
    from jinja2 import Environment, PackageLoader, StrictUndefined
    from markupsafe import Markup

    def breakable(name: str) -> Markup:
        """A long name wraps between its parts."""
        return Markup("<wbr>").join(re.split(r"(?<=[./_])(?=\D)", visible(name)))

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
    environment.filters["classes"] = lambda x: (
        f"{x.kind} minor" if x.optional or x.minor else x.kind
    )
    environment.filters["breakable"] = breakable
    template = environment.get_template("page.html")
    return template.render(title=title, document=document, unabridged=unabridged)
