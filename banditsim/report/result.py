"""The forms that every result shares: text, JSON, a data frame, plots, a notebook view and an HTML page."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

from banditsim.report.document import Document

if TYPE_CHECKING:
    import pandas as pd
    from matplotlib.figure import Figure


class Result(ABC):
    @abstractmethod
    def document(self) -> Document:
        """What the result has to say."""

    @abstractmethod
    def to_dict(self) -> dict[str, Any]:
        """The object that `--json` prints."""

    @abstractmethod
    def to_frame(self) -> "pd.DataFrame":
        """The main figures as a tidy data frame."""

    def plot(self, ax: Any = None, *, chart: str | int | None = None) -> "Figure":
        """The result's charts in one matplotlib figure.

        ax: your own axes, which get the first chart; or several, which get the charts in order.
        chart: the position of the one chart to draw, or words from the titles of those to draw.

        >>> import banditsim as bs
        >>> from matplotlib.figure import Figure
        >>> axes = Figure().subplots()
        >>> bs.simulate(bs.worlds.Cosine()).plot(ax=axes, chart="regret") is axes.figure
        True
        """
        from banditsim.report.plots import figure

        return figure(self.document().charts(), ax, chart)

    def to_html(self) -> str:
        """A self-contained page."""
        from banditsim.report.html import page

        return page(self.document())

    def save_report(self, path: str | Path, *, overwrite: bool = False) -> None:
        """Write the page of `to_html`."""
        from banditsim.outputs import write_text

        write_text(path, self.to_html(), overwrite=overwrite)

    def __str__(self) -> str:
        from banditsim.report.text import render

        return render(self.document())

    def _repr_html_(self) -> str:
        from banditsim.report.html import fragment

        return fragment(self.document())
