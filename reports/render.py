"""Fills the templates of the self-contained HTML reports."""

from __future__ import annotations

from importlib.metadata import version
from importlib.resources import files

from jinja2 import Environment, FunctionLoader, StrictUndefined

REPORT_FILE_NAME = "report.html"


def read_template(name: str) -> str:
    """Return the text of the file `name` in the templates directory."""
    return (files("beamzero.reports") / "templates" / name).read_text(encoding="utf-8")


def render_template(template: str, **context: object) -> str:
    """Return the HTML of the Jinja file `template`, filled with the variables in `context`."""
    environment = Environment(
        loader=FunctionLoader(read_template),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["f"] = format
    environment.filters["or_dash"] = lambda number, spec: "–" if number is None else format(number, spec)
    return environment.get_template(template).render(version=version("beamzero"), **context)
