"""Filling in a page. Everything is escaped, so users' text stays text."""

from pathlib import Path
from typing import Any

import jinja2


def rendered(template: str, **values: Any) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).with_name("pages"))
    environment = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.get_template(template).render(values)
