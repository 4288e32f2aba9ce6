"""A document as one self-contained HTML page, or as a piece of a notebook."""

import math
from collections.abc import Mapping
from functools import cache

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from banditsim.errors import check_number
from banditsim.report.document import Document
from banditsim.report.text import cell_text, figure_columns, one_line, printable
from banditsim.version import __version__


def page(document: Document, *, refresh: float | None = None) -> str:
    """A whole page that needs no script, network or other file. With `refresh`, it reloads after that many seconds."""
    seconds = None if refresh is None else math.ceil(check_number("refresh", refresh, above=0))
    return _render("page.jinja", document, refresh=seconds)


def fragment(document: Document) -> str:
    """The page's content, with styles that reach nothing outside it."""
    return _render("report.jinja", document)


def _render(template: str, document: Document, **values: object) -> str:
    charts = []
    for chart in document.charts():
        from banditsim.report import plots

        charts.append((plots.title_of(chart), plots.description(chart), Markup(plots.svg(chart))))
    return _environment().get_template(template).render(document=document, charts=charts, version=__version__, **values)


def _setting_text(value: object) -> str:
    """A setting is there to be typed again, so numbers are neither rounded nor grouped."""
    if isinstance(value, Mapping):
        return ", ".join(f"{one_line(name)}: {_setting_text(item)}" for name, item in value.items()) or "none"
    if isinstance(value, list | tuple):
        separator = "; " if any(isinstance(item, Mapping | list | tuple) for item in value) else ", "
        return separator.join(map(_setting_text, value)) or "none"
    if isinstance(value, bool):
        return cell_text(value)
    return "none" if value is None else one_line(value)


def _shown(value: object) -> str:
    return value if isinstance(value, Markup) else printable(str(value))


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("banditsim.report"),
        autoescape=True,
        finalize=_shown,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(cell=cell_text, figure_columns=figure_columns, setting=_setting_text)
    return environment
