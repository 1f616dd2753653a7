"""One HTML file that needs no network and no script: page.html.jinja, filled with the values of html_view.py."""

from __future__ import annotations

from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from ..model.reports import Report
from .diff import Difference
from .html_view import page_of
from .text_safety import without_controls

if TYPE_CHECKING:
    import jinja2


def render_html(report: Report, difference: Difference | None = None) -> str:
    return without_controls(_template().render(page=page_of(report, difference), style=_text_of("style.css")))


@lru_cache(maxsize=None)
def _template() -> jinja2.Template:
    import jinja2  # Only a run that writes HTML pays for it.

    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    return environment.from_string(_text_of("page.html.jinja"))


def _text_of(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")
