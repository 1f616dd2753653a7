"""HTML files that need no network: the .jinja templates, filled with the values of html_view.py."""

from __future__ import annotations

import base64
import hashlib
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from ..model.reports import Report
from .diff import Difference
from .text_safety import without_controls

if TYPE_CHECKING:
    import jinja2

# What a copy button does, and the only code that the page's policy lets run. The clipboard's API would need HTTPS.
_COPY = (
    "getSelection().selectAllChildren(this.nextElementSibling);"
    "this.textContent=document.execCommand('copy')?'Copied':'Press Ctrl+C'"
)


def render_html(report: Report, difference: Difference | None = None) -> str:
    """Render a report as a page, with what changed since the baseline if `difference` is given."""
    # Imported late, so that only a run that writes HTML pays for them.
    from .html_view import build_page
    from .verified_work import workload_plots

    page = build_page(report, difference)
    workloads = workload_plots(report, difference)
    return render_template("page.html.jinja", merged=report.merged, page=page, workloads=workloads)


def render_template(name: str, **values: object) -> str:
    """Fill one of the templates in this folder. Every value is escaped."""
    template = _environment().get_template(name)
    copy_hash = base64.b64encode(hashlib.sha256(_COPY.encode()).digest()).decode()
    style = _read_resource("style.css")
    return without_controls(template.render(style=style, copy_code=_COPY, copy_hash=copy_hash, **values))


@lru_cache(maxsize=None)
def _environment() -> jinja2.Environment:
    import jinja2

    return jinja2.Environment(
        loader=jinja2.FunctionLoader(_read_resource),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )


def _read_resource(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")
