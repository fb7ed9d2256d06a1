"""Tables on stdout. Cells are text, never markup: they hold users' class names."""

from collections.abc import Iterable, Sequence


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], total: Sequence[str] | None = None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE, show_edge=False, show_footer=total is not None, pad_edge=False, padding=(0, 0, 0, 1))
    for index, title in enumerate(header):
        table.add_column(title, total[index] if total else "", justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)
