"""Markdown tables of models, printed a row at a time so that a long run shows its progress."""

from collections.abc import Sequence


def print_heading(title: str, columns: Sequence[str]) -> None:
    print(f"\n{title}\n")
    print_row("Model", columns)
    print_row("---", ["---:"] * len(columns))


def print_row(name: str, cells: Sequence[str]) -> None:
    print(f"| {name:<19} | " + " | ".join(f"{cell:>12}" for cell in cells) + " |", flush=True)


def milliseconds(seconds: float | None) -> str:
    if seconds is None:
        return "-"
    return f"{1e3 * seconds:.0f}" if seconds >= 0.0999 else f"{1e3 * seconds:#.3g}"
