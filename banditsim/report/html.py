"""A document as one self-contained HTML page, or as a piece of a notebook."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from banditsim.report.document import Document
from banditsim.report.text import cell_text, figure_columns, one_line, printable
from banditsim.version import __version__


class Picture(NamedTuple):
    """A chart as it was drawn."""

    title: str
    description: str
    svg: Markup


def page(document: Document) -> str:
    """A whole page that needs no script, network or other file."""
    return render("page.jinja", document, pictures_of(document))


def fragment(document: Document) -> str:
    """The page's content, with styles that reach nothing outside it."""
    return render("report.jinja", document, pictures_of(document))


def pictures_of(document: Document) -> list[Picture]:
    pictures = []
    for chart in document.charts():
        from banditsim.report import plots

        pictures.append(Picture(plots.title_of(chart), plots.description(chart), Markup(plots.svg(chart))))
    return pictures


def render(template: str, document: Document, pictures: Sequence[Picture], live: dict[str, Any] | None = None) -> str:
    values = {"document": document, "pictures": pictures, "live": live, "version": __version__}
    return _environment().get_template(template).render(values)


@cache
def source_of(name: str) -> str:
    """A style or script as the page includes it."""
    return _environment().get_template(name).render()


def _split_bounds(figure: str) -> tuple[str, str]:
    """A narrow page shows the bounds, or the error, below the value."""
    value, mark, bounds = figure.partition(" ±" if " ±" in figure else " (")
    return value, mark.strip() + bounds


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
    environment.filters.update(
        cell=cell_text, figure_columns=figure_columns, setting=_setting_text, split_bounds=_split_bounds
    )
    return environment
