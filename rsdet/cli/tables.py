"""Tables on stdout. Cells are text, never markup: they hold users' class names."""

from collections import Counter
from collections.abc import Iterable, Sequence


def print_table(
    header: Sequence[str],
    rows: Iterable[Sequence[str]],
    total: Sequence[str] | None = None,
    text_columns: Sequence[int] = (0,),
) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Table

    table = Table(box=box.SIMPLE, show_edge=False, show_footer=total is not None, pad_edge=False, padding=(0, 0, 0, 1))
    for index, title in enumerate(header):
        table.add_column(
            title, total[index] if total else "", justify="left" if index in text_columns else "right", overflow="fold"
        )
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = 200
    console.print(table)


def print_counts(classes: Iterable[str]) -> None:
    counts = Counter(classes)
    print_table(
        ("class", "objects"),
        [(name, f"{count:,}") for name, count in counts.most_common()],
        ("all", f"{counts.total():,}"),
    )
