"""Lines of the Markdown tables that the benchmarks print."""


def table_header(*titles: str) -> str:
    """Returns a table's first two lines: the titles, and the rule below them."""
    rule = ["---"] * len(titles)
    return f"{table_row(*titles)}\n{table_row(*rule)}"


def table_row(*cells: object) -> str:
    return f"| {' | '.join(map(str, cells))} |"
