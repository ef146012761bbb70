"""Redraws the README's headline chart from the figures that `bench_layer.py --json` saved."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure

DOCS = Path(__file__).resolve().parents[1] / "docs"
COLORS = {"BF16": "#b4bac1", "torchao": "#d9a441", "TE": "#6f8f72", "distfp8": "#1f6fd0"}  # by a name's first word

Figures = dict[str, dict[str, Any]]  # by contender


def library_of(name: str) -> str:
    return name.split()[0]


def draw(axes: Axes, title: str, names: list[str], figures: Figures, key: str, style: str) -> None:
    shown = {row: figures[name] for row, name in enumerate(names) if name in figures and figures[name][key]}
    colors = [COLORS[library_of(names[row])] for row in shown]
    bars = axes.barh(list(shown), [each[key] for each in shown.values()], height=0.72, color=colors)
    labels = [format(each[key], style) + ("" if each["right"] else "*") for each in shown.values()]
    axes.bar_label(bars, labels, padding=3)
    axes.set_title(title, loc="left", fontsize=11)
    axes.set_xticks([])
    axes.margins(x=0.2)
    axes.tick_params(left=False)
    axes.spines[["top", "right", "bottom"]].set_visible(False)


def chart(machine: str, by_length: dict[int, Figures]) -> Figure:
    everyone = dict.fromkeys(name for figures in by_length.values() for name in figures)
    names, first = sorted(everyone, key=lambda name: list(COLORS).index(library_of(name))), min(by_length)
    panels = [(f"ms at {tokens:,} tokens", figures, "ms", ".1f") for tokens, figures in sorted(by_length.items())]
    panels.append((f"MiB held for backward at {first:,}", by_length[first], "held_mib", ",.0f"))
    figure = Figure(figsize=(max(9, 2.4 + 2.9 * len(panels)), 1.4 + 0.3 * len(names)), layout="constrained")
    row = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, figures, key, style) in zip(row, panels):
        draw(axes, title, names, figures, key, style)
    row[0].set_yticks(range(len(names)), names)
    row[0].invert_yaxis()
    for label in row[0].get_yticklabels():
        label.set_fontweight("bold" if library_of(label.get_text()) == "distfp8" else "normal")
    figure.suptitle("One Llama 3 8B layer, forward plus backward (shorter is better)", fontweight="bold")
    wrong = not all(each["right"] for figures in by_length.values() for each in figures.values())
    note = "* beyond the benchmark's limit on error against BF16\n" if wrong else ""
    figure.supxlabel(note + machine, fontsize=8, color="#555555")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, nargs="?", default=DOCS / "headline.json", help="default: in docs/")
    parser.add_argument("--picture", type=Path, default=DOCS / "headline.png", help="default: docs/headline.png")
    args = parser.parse_args()
    try:
        saved = json.loads(args.figures.read_text())
        machine, by_length = saved["machine"], {int(tokens): each for tokens, each in saved["tokens"].items()}
    except (OSError, ValueError, LookupError, TypeError) as error:
        sys.exit(f"Cannot read {args.figures}: {error!r}. Write it with `bench_layer.py --json FILE`.")
    chart(machine, by_length).savefig(args.picture, dpi=130)


if __name__ == "__main__":
    main()
