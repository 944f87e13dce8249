"""Rows as Markdown tables."""

import statistics
from collections import defaultdict

from measure import Row, Table


def print_tables(rows: list[Row]) -> bool:
    """Print the median of each row's rounds, and say whether all results agree."""
    tables: dict[Table, dict[str, list[Row]]] = defaultdict(lambda: defaultdict(list))
    for row in rows:
        tables[row.table][row.name].append(row)
    agree = True
    for table, rounds in tables.items():
        print(f"\n| {table.title} | ms {table.unit} | Speed | Start, s | Whole, s | MB | Result |")
        print("|---" * 7 + "|")
        medians = [
            Row(table, name, *map(statistics.median, zip(*(r[2:] for r in own), strict=True)))
            for name, own in rounds.items()
        ]
        first = medians[0]
        for row in medians:
            same = abs(row.result - first.result) <= table.tolerance * abs(first.result)
            agree &= same
            print(
                f"| {row.name} | {float(f'{row.steady:.3g}'):g} | {first.steady / row.steady:.2f}x "
                f"| {row.start:.1f} | {row.whole:.1f} | {row.memory:.0f} "
                f"| {row.result:.5g}{'' if same else ' DIFFERS'} |",
                flush=True,
            )
    return agree
