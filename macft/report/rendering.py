"""Renders the HTML templates in `pages/`."""

from pathlib import Path

import jinja2


def render_page(template: str, **variables: object) -> str:
    """Fills in a template. Every value is escaped, so text from the user's data cannot become markup."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("pages")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template(template).render(variables)
