"""Prefetches what the buffered CPU kernels will read and write a row later."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from polykern import lang as kl
from polykern.core.integers import ceil_div
from polykern.ops.depthwise.cpu.channel_vectors.tiles import ChannelTile, Row, Share
from polykern.ops.depthwise.cpu.loops import has_adjacent_columns, prefetch_run


class Lookahead:
    """Fetches the pixels below each tile of a row, in the source and in the destination.

    With adjacent channels each pixel is a cache miss of its own, and a tile's worth at once stalls
    the multipliers. So in 2-D the filter's rows take turns to fetch a few, if the tile has a step
    for each turn. Rounding up makes up for some of the turns that an image's edge leaves out.
    """

    def __init__(
        self,
        source: kl.In,
        dest: kl.In,
        row: Row,
        channel: kl.Value,
        share: Share,
        tile: ChannelTile,
    ) -> None:
        self._source, self._dest, self._row = source, dest, row
        self._channel, self._share, self._tile = channel, share, tile
        *depth, rows = tile.outer
        is_spread = not (depth or tile.is_flat or has_adjacent_columns(source))
        self._turns = max(rows.taps // rows.dest_step, 1) * tile.parts if is_spread else 0
        self._steps_in_a_turn = 0
        self._next_step: kl.Variable

    def start_tile(self, step: kl.Value, steps: int) -> None:
        """Fetches the whole tile, unless it is left to the turns."""
        self._steps_in_a_turn = ceil_div(steps, self._turns) if 0 < self._turns <= steps else 0
        if self._steps_in_a_turn:
            self._next_step = kl.var(step)
        else:
            self._fetch(step, steps)

    def take_turn(self) -> None:
        """To be called for each row of the filter."""
        if self._steps_in_a_turn:
            self._fetch(self._next_step.get(), self._steps_in_a_turn)
            self._next_step.add(self._steps_in_a_turn)

    def _fetch(self, step: kl.Value, steps: int) -> None:
        row, share, tile, channel = self._row, self._share, self._tile, self._channel
        rows, columns = tile.outer[-1], tile.columns
        ahead = row.inside[-1].end, share.first_inside + step * columns.source_step, channel
        for _, sheet in row.sheets():
            shape = rows.source_step, steps * columns.source_step
            _prefetch(self._source, (*sheet, *ahead), *shape, tile.fan_in, tile)
        below = row.index[-1] + 1, share.dest_left + step * columns.dest_step, channel
        shape = 1, steps * columns.dest_step
        _prefetch(self._dest, (*row.index[:-1], *below), *shape, tile.fan_out, tile)


def _prefetch(
    array: kl.Array, corner: Sequence[kl.Value], rows: int, pixels: int, fan: int, tile: ChannelTile
) -> None:
    """Pixels of a later row, from (image, ..., row, column, channel of x) on.

    In a line or a small plane, what comes later is the next vector.
    """
    (image, *place, channel), lanes = corner, tile.width * fan
    start = array.at(image, *[0] * len(place), channel * fan)
    if has_adjacent_columns(array):  # in address order, if the planes are dense
        share = start.at(0, *(at * lanes for at in place[:-1]), place[-1] * (rows * lanes), lanes)
        prefetch_run(share.permute(*range(len(place)), -1, -2), rows * pixels * lanes)
        return
    sheet = start.at(0, *place)[(0,) * (len(place) - 1)]
    sheet = sheet.at(-1, 0, lanes) if tile.is_flat else sheet
    for row, column in itertools.product(range(rows), range(pixels)):
        prefetch_run(sheet[row, column], lanes)
