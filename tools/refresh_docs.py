"""Rewrites the generated tables of the docs, and the charts.

A table stands between `<!-- generated: VIEW DEVICE SUITE [TITLE ...] -->` and `<!-- end -->`. VIEW
is a function from VIEWS, and TITLE a regular expression that chooses among the tables. The
figures come from docs/results/DEVICE/SUITE.json, which tools/measure.py writes.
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
BLOCK = re.compile(r"^(<!-- generated: (.*?) -->).*?(<!-- end -->)", re.DOTALL | re.MULTILINE)


def markdown(rows):
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    cells = [
        [figure(h, row[h]) if row.get(h) is not None else "" for h in headings] for row in rows
    ]
    lines = [headings, ["---"] * len(headings), *cells]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def titled(table, rows):
    return f"{table.title}:\n\n{markdown(rows)}"


def table(tables, columns="."):
    """Each table with its labels, and the columns that match a regular expression."""

    def chosen(row):
        return {
            h: cell for h, cell in row.items() if isinstance(cell, str) or re.search(columns, h)
        }

    return "\n".join(titled(each, [*map(chosen, each.rows)]) for each in tables)


def passes(row, contender):
    times = [row.get(f"{contender} {name} us") for name in PASSES]
    return None if None in times else " / ".join(figure("us", time) for time in times)


def layers(tables, *columns):
    """Depthwise tables, with the three passes in one cell."""

    def brief(row):
        return {
            "layer": row["layer"],
            "floor": row["floor us"],
            **{side: passes(row, side) for side in SIDES},
            **{column.removesuffix(" us"): row.get(column) for column in columns},
        }

    return "\n".join(titled(each, [*map(brief, each.rows)]) for each in tables)


def sides(tables):
    """Several depthwise tables as one, with a layer's two layouts side by side."""
    rows = {}
    for table in tables:
        layout = re.search("NCHW|NHWC", table.title)[0]
        for row in table.rows[:-1]:
            cells = {side: passes(row, side) for side in SIDES} | {"speed-up": row["speed-up"]}
            joined = rows.setdefault(
                row["layer"], {"layer": row["layer"], "floor": row["floor us"]}
            )
            joined |= {f"{layout} {heading}": cell for heading, cell in cells.items()}
    return markdown(list(rows.values()))


def means(tables):
    """The last row of several depthwise tables."""
    rows = []
    for table in tables:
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


VIEWS = {function.__name__: function for function in (table, layers, sides, means)}


def saved_run(device, suite):
    return DOCS / "results" / device / f"{suite}.json"


def benchmark(view, device, suite, title=".", *arguments):
    command = f"`polykern bench {suite} --device {device}`"
    if not saved_run(device, suite).exists():
        return f"{command} measures this on your machine.\n"
    run = Run.read(saved_run(device, suite))
    tables = [each for _, each in run.tables if each.rows and re.search(title, each.title)]
    if not tables:
        raise LookupError(f"{saved_run(device, suite)} has no table like {title!r}")
    return f"{VIEWS[view](tables, *arguments)}\n*{command} on {run.caption()}.*\n"


def refreshed(text):
    def fill(block):
        words = shlex.split(block[2])
        return (
            f"{block[1]}\n\n{support() if words == ['support'] else benchmark(*words)}\n{block[3]}"
        )

    return BLOCK.sub(fill, text)


def main():
    for page in (DOCS / "benchmarks.md", DOCS / "support.md"):
        page.write_text(refreshed(page.read_text()))
    draw("depthwise", "cuda", "--dtype", "bfloat16")
    draw("models", "cuda")


def draw(suite, device, *options):
    command = [sys.executable, "-m", "polykern", "bench", suite, "--load", saved_run(device, suite)]
    chart = ["--chart", DOCS / "pictures" / f"{suite}.svg"]
    subprocess.run([*command, *options, *chart], check=True, stdout=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
