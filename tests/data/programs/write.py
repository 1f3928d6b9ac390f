"""Writes the present format's program, which calls every public function, and its results.

Run it from tests/ on the oldest PyTorch that polykern supports, as `python -m data.programs.write`.
Files of a format that has been released are never written again.
"""

from pathlib import Path

import torch

import polykern as pk
from polykern.frontends.torch.graphs.stored import VERSION
from tests.support.torch_calls import CASES, Calling, gate

CHOSEN = list(CASES.values())
SHAPES = list(dict.fromkeys(shape for case in CHOSEN for shape in case.shapes))


def everything(*arrays):
    by_shape = dict(zip(SHAPES, arrays, strict=True))
    results = [case.ours(*map(by_shape.get, case.shapes)) for case in CHOSEN]
    x, weight, rows = by_shape[None, 3, 5, 6], by_shape[3, 1, 3, 3], by_shape[None, 4]
    pk.check_pvals(rows.softmax(-1))
    return (
        results,
        pk.depthwise_conv(x, weight, padding=((1, 0), 2), dilation=2, activation="gelu"),
        pk.depthwise_conv_transpose(x, weight, stride=2, output_padding=1),
        pk.logical_and(rows > 0, 1 << 63, out=torch.empty_like(rows)),
        pk.logical_or(rows > 1, b=rows < 0),
        gate(rows, y=rows, scale=rows.shape[0]),
    )


def arrays(batch):
    generator = torch.Generator().manual_seed(batch)
    shapes = [[batch if size is None else size for size in shape] for shape in SHAPES]
    return tuple(torch.randn(shape, dtype=torch.float64, generator=generator) for shape in shapes)


def program():
    batch = torch.export.Dim("batch")
    sizes = tuple({0: batch} if shape[0] is None else None for shape in SHAPES)
    return torch.export.export(Calling(everything), arrays(2), dynamic_shapes=(sizes,))


def main():
    exported = program()
    exported.example_inputs = None
    for node in exported.graph.nodes:
        node.meta.pop("stack_trace", None)  # it names the writer's folders
    path, arguments = Path(__file__).with_name(f"format-{VERSION}.pt2"), arrays(1)
    torch.export.save(exported, path)
    torch.save({"arguments": arguments, "results": everything(*arguments)}, path.with_suffix(".pt"))


if __name__ == "__main__":
    main()
