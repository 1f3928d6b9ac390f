"""Rewrites the generated tables of the docs, and the chart.

A table stands between `<!-- generated: FUNCTION ARGUMENTS -->` and `<!-- end -->`, with a function
from GENERATORS. Figures come from docs/results, which `polykern bench --json` wrote.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import polykern as pk
from polykern.bench.tables import PASSES, SIDES
from polykern.cli.info import in_brief
from polykern.cli.output import figure
from polykern.cli.results import Run
from polykern.ops import register_all
from polykern.runtime.operators import REGISTRY

DOCS = Path(__file__).resolve().parents[1] / "docs"
BLOCK = re.compile(r"(<!-- generated: (.*?) -->\n).*?(<!-- end -->)", re.DOTALL)


def markdown(rows):
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [
        [figure(h, row[h]) if row.get(h) is not None else "" for h in headings] for row in rows
    ]
    lines = [headings, ["---"] * len(headings), *cells]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def find(results, title):
    """The tables whose titles match a regular expression."""
    tables = Run.read(DOCS / "results" / f"{results}.json").tables
    found = [table for _, table in tables if re.search(title, table.title)]
    if not found:
        raise LookupError(f"{results}.json has no table like {title!r}")
    return found


def plain(results, title, columns="."):
    """One table, with its labels and the columns that match a regular expression."""
    (table,) = find(results, title)
    return markdown(
        [
            {h: cell for h, cell in row.items() if isinstance(cell, str) or re.search(columns, h)}
            for row in table.rows
        ]
    )


def passes(row, contender):
    times = [row.get(f"{contender} {name} us") for name in PASSES]
    return None if None in times else " / ".join(figure("us", time) for time in times)


def layers(results, title, *columns):
    """A depthwise table, with the three passes in one cell."""
    (table,) = find(results, title)
    return markdown(
        [
            {
                "layer": row["layer"],
                "floor": row["floor us"],
                **{side: passes(row, side) for side in SIDES},
                **{column.removesuffix(" us"): row[column] for column in columns},
            }
            for row in table.rows
        ]
    )


def sides(results, title):
    """Several depthwise tables as one, with a layer's two layouts side by side."""
    rows = {}
    for table in find(results, title):
        layout = re.search("NCHW|NHWC", table.title)[0]
        for row in table.rows[:-1]:
            cells = {side: passes(row, side) for side in SIDES} | {"speed-up": row["speed-up"]}
            joined = rows.setdefault(
                row["layer"], {"layer": row["layer"], "floor": row["floor us"]}
            )
            joined |= {f"{layout} {heading}": cell for heading, cell in cells.items()}
    return markdown(list(rows.values()))


def means(*results_and_title):
    """The last row of several depthwise tables."""
    *runs, title = results_and_title
    rows = []
    for table in (table for results in runs for table in find(results, title)):
        *each, mean = table.rows
        rows.append(
            {
                "run": table.title.partition(": ")[2],
                **{column: mean[column] for column in ("speed-up", "forward speed-up")},
                "worst layer's speed-up": min(row["speed-up"] for row in each),
                "median pass, of the floor": re.search(r"\d+%", " ".join(table.notes))[0],
            }
        )
    return markdown(rows)


def support():
    register_all()
    own = {name: op for name, op in sorted(REGISTRY.items()) if name in pk.__all__}
    return markdown(
        [
            {
                "operator": f"`{name}`",
                "dtypes": in_brief(op.dtypes),
                "devices": ", ".join(op.devices),
            }
            for name, op in own.items()
        ]
    )


GENERATORS = {function.__name__: function for function in (plain, layers, sides, means, support)}


def refreshed(text):
    def fill(block):
        name, *arguments = shlex.split(block[2])
        return f"{block[1]}\n{GENERATORS[name](*arguments)}\n{block[3]}"

    return BLOCK.sub(fill, text)


def main():
    for page in DOCS.glob("*.md"):
        page.write_text(refreshed(page.read_text()))
    saved = ["--load", DOCS / "results" / "h100.json", "--dtype", "bfloat16"]
    command = [sys.executable, "-m", "polykern", "bench", "depthwise", *saved]
    chart = ["--chart", DOCS / "pictures" / "depthwise.svg"]
    subprocess.run([*command, *chart], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
