"""Depthwise convolution on tensor cores, for 16-bit floats at stride 1.

A row of the filter takes octets of the source to an octet of the result by a banded matrix, so a
warp convolves its slots with one `kl.mma` for each two source octets. The weight gradient
multiplies the transposed octets of x by those of dy, and adds up the diagonals.

The band's zeros would turn an infinity into NaNs outside its window, so a thread that finds a
result that is not finite sums its results again, plainly.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator

from polykern import lang as kl
from polykern.core.integers import round_up
from polykern.core.targets import WARP
from polykern.lang.scheduling import fetch_whole_lines, keep_resident
from polykern.ops.depthwise.gpu.boxes import SharedBox, Walked, await_fetches, clear
from polykern.ops.depthwise.gpu.mma_toeplitz.tiles import (
    OCTET,
    SLOTS,
    OctetTile,
    Share,
    stretches,
    taps_under,
)
from polykern.ops.depthwise.gpu.tiling import Correlation, Filters, TileGrid, inner_product
from polykern.ops.depthwise.partials import Sums
from polykern.ops.stages.fusion import KernelStage, Writer

_MOST_UNROLLED_ROWS = 16

# Filtering: results[slot, element] += pixels[slot, two octets] @ band[element, two octets].T
_RESULTS, _PIXELS, _BAND = (
    kl.Fragment(SLOTS, OCTET),
    kl.Fragment(SLOTS, 2 * OCTET),
    kl.Fragment(OCTET, OCTET),
)
# The weight gradient: sums[two octets of x, element of dy] += x.T @ dy, over the slots
_SUMS, _X, _DY = (
    kl.Fragment(2 * OCTET, OCTET),
    kl.Fragment(2 * OCTET, SLOTS, transposed=True),
    kl.Fragment(OCTET, SLOTS, transposed=True),
)


class Bands:
    """A block's filters in shared memory, with zeros on both sides of each row.

    Planes need two neighbouring taps in a register, so their entries hold a tap and the next.
    """

    def __init__(self, tile: OctetTile, table: kl.Array) -> None:
        self._tile, self._table = tile, table
        self._channel, self._row, self._entry = self._pitches(tile)

    @staticmethod
    def _pitches(tile: OctetTile) -> tuple[int, int, int]:
        entry = 2 if tile.group == 1 else 1
        row = (tile.reach + 1) * tile.pixels * entry
        return round_up(tile.height * row, 2 * OCTET) + OCTET, row, entry

    @classmethod
    def size(cls, tile: OctetTile) -> int:
        return tile.channels * cls._pitches(tile)[0]

    def fill(self, filters: Filters, first: kl.Value, skew: kl.Value) -> None:
        tile = self._tile
        shape = tile.channels, tile.height, tile.width, self._entry
        taps = self._table.at((skew + tile.pixels - 1) * self._entry)
        filters.copy_to(taps.restride(shape, (*self._pitches(tile), -1)), first, tile.rounding)

    def blocks(self, group: kl.Value, octet: kl.Index) -> list[kl.Value]:
        """For each row of the filter, the thread's word of the band's block for a source octet."""
        tile = self._tile
        result, source = _BAND.place()
        result_pixel, channel = kl.divmod(result, tile.group)
        source_pixel, source_channel = kl.divmod(source, tile.group)
        entry = source_pixel - result_pixel + (tile.pixels - 1)
        own = self._table.at((group * tile.group + channel) * self._channel + entry * self._entry)
        own = own.at(octet * tile.pixels * self._entry)
        taps = [own.load(row * self._row, lanes=self._entry) for row in range(tile.height)]
        if tile.group == 1:
            return [pair.bitcast(kl.u32) for pair in taps]
        # The word is for two channels of a pixel, and a result depends on one of them at most.
        low, high = ((channel == source_channel + half).to(kl.u32) for half in (0, 1))
        return [tap.bitcast(kl.u16).to(kl.u32) * (low | high << 16) for tap in taps]


@kl.kernel
def mma_toeplitz_convolve(
    source: Walked,
    filters: Filters,
    dest: Walked,
    grid: TileGrid,
    after: KernelStage,
    *,
    tile: OctetTile,
    resident: int,
) -> None:
    """The forward pass, or with the filter flipped the input gradient."""
    keep_resident(resident)
    fetch_whole_lines()
    box, table_size = tile.source_box, Bands.size(tile)
    shared = kl.local(tile.rounding, box.size + table_size, aligned=OCTET)
    inputs, bands = SharedBox(source, tile.source, box, shared), Bands(tile, shared.at(box.size))
    outputs = SharedBox(dest, tile.dest, tile.dest_box, shared)
    read, written = grid.own_windows(box, outputs.box)
    clear(shared, box.size + table_size)
    inputs.fetch(read)
    band, group, _ = kl.unravel(kl.thread_id(), tile.bands, tile.groups, WARP)
    first_row, first_channel = band * tile.rows, read.channel + group * tile.group
    _, element = _RESULTS.place()
    biases = [
        filters.start(first_channel + (element + i) % tile.group, tile.rounding) for i in (0, 1)
    ]
    bands.fill(filters, read.channel, grid.skew)
    await_fetches()

    sums, top = [kl.var(kl.vector(biases * 2)) for _ in range(tile.rows)], read.row + first_row
    own = shared.at(tile.offset(box, group, *_PIXELS.address()))
    for octet, depth in _steps(tile):
        blocks = [bands.blocks(group, octet + step) for step in range(depth)]
        taps = [kl.vector(row).bitcast(tile.rounding) for row in zip(*blocks, strict=True)]
        octets = own.at(first_row * box.row_pitch).at(octet * OCTET)
        for stretch in stretches(tile.height, tile.rows, top, inputs.array.shape[2]):
            _convolve(octets, box.row_pitch, stretch, taps, sums)
    kl.barrier()  # the results take the source's place

    def put(row: kl.Index, lane: kl.Index, result: kl.Value) -> None:
        at = tile.offset(outputs.box, group, *_RESULTS.place(lane))
        results = shared.at(at + first_row * outputs.box.row_pitch)
        results.store(row * outputs.box.row_pitch, result.to(tile.rounding))

    totals = [variable.get() for variable in sums]
    writer = Writer(after, first_channel + element % tile.group, min(tile.group, 2))
    for row, total in enumerate(totals):
        put(row, 0, writer(total[:2]))
        put(row, 2, writer(total[2:]))
    # An infinity spoils a whole octet in each row that it reaches, so a few results tell.
    samples = [total[::2] for total in (*totals[: -1 : tile.height], totals[-1])]
    with kl.when(~kl.isfinite(kl.sum(kl.concat(samples)))):
        for index in kl.loop(4 * tile.rows):
            down, lane = kl.divmod(index, 4)
            slot, within = _RESULTS.place(lane)
            image, octet = kl.divmod(slot, tile.across)
            pixel, member = kl.divmod(octet * OCTET + within, tile.group)
            image, channel = read.image + image, first_channel + member
            with kl.when((image < inputs.array.shape[0]) & (channel < inputs.array.shape[1])):
                planes = filters.weight[channel], inputs.array[image, channel]
                total = inner_product(
                    *planes, top + down, written.column - grid.left + pixel, tile.rounding
                )
                put(
                    down,
                    lane,
                    Writer(after, channel)(total + filters.start(channel, tile.rounding)),
                )
    kl.barrier()
    outputs.deliver(written)


def _steps(tile: OctetTile) -> Iterator[tuple[kl.Index, int]]:
    """The source octets, two at a time and then perhaps one: (the first, how many)."""
    pairs, odd = divmod(tile.reach, 2)
    looped = pairs > 1 and pairs * tile.height > _MOST_UNROLLED_ROWS
    for octet in kl.loop(0, 2 * pairs, 2) if looped else range(0, 2 * pairs, 2):
        yield octet, 2
    if odd:
        yield 2 * pairs, 1


def _convolve(
    source: kl.Array, pitch: int, stretch: range, taps: list[kl.Value], sums: list[kl.Variable]
) -> None:
    totals = [variable.get() for variable in sums]
    for row in stretch:
        pixels = kl.Fragment(SLOTS, 4 * taps[0].lanes).load(source, row * pitch)
        for tap in taps_under(row, len(taps), len(sums)):
            totals[row - tap] = kl.mma(pixels, taps[tap], totals[row - tap])
    for variable, total in zip(sums, totals, strict=True):
        variable.set(total)


@kl.kernel
def mma_toeplitz_grad_weight(
    x: Walked,
    dy: Walked,
    out: Sums,
    grid: TileGrid,
    *,
    tile: OctetTile,
    share: Share,
    resident: int,
) -> None:
    """The weight and bias gradients."""
    keep_resident(resident)
    fetch_whole_lines()
    shared, box = (
        kl.local(tile.rounding, share.elements(tile), aligned=OCTET),
        share.source_box(tile),
    )
    inputs = SharedBox(x, tile.source, box, shared)
    gradients = SharedBox(dy, tile.dest, tile.dest_box, shared.at(box.size))
    correlation = Correlation(inputs, gradients, out, grid, tile.terms)
    down, across, group, _ = kl.unravel(kl.thread_id(), *share.counts(tile), tile.groups, WARP)
    first_tap, first_octet = down * share.height, across * 2 * share.pairs
    own_x = shared.at(tile.offset(box, group, *_X.address()) + first_tap * box.row_pitch)
    own_x = own_x.at(first_octet * OCTET)
    own_dy = gradients.shared.at(tile.offset(gradients.box, group, *_DY.address()))

    zero, pitch = kl.zeros(kl.f32, 4), gradients.box.row_pitch
    sums = [[kl.var(zero) for _ in range(share.height)] for _ in range(share.pairs)]
    bias_sum = kl.var(zero)
    for x_window, dy_window in correlation.tiles():
        stop = kl.minimum(gradients.box.rows, gradients.array.shape[2] - dy_window.row)
        for first_row in kl.loop(0, stop, tile.rows) if tile.bands > 1 else [0]:
            band = own_dy.at(first_row * pitch)
            rows = [_DY.load(band, row * pitch) for row in range(tile.rows)]
            if out.db is not None:
                ones = kl.constant(1, tile.rounding, 8)
                bias_sum.add(
                    functools.reduce(lambda total, row: kl.mma(ones, row, total), rows, zero)
                )
            top = x_window.row + first_row + first_tap
            for stretch in stretches(share.height, tile.rows, top, inputs.array.shape[2]):
                for pair, totals in enumerate(sums):
                    octets = own_x.at(first_row * box.row_pitch).at(2 * pair * OCTET)
                    _correlate(octets, box.row_pitch, stretch, rows, totals)

    # A tap's gradient lies along a diagonal, where the channels of x and dy are the same.
    for offset in (0, 1):
        of_x, of_dy = _SUMS.place(offset)
        (x_pixel, x_channel), (pixel, member) = (kl.divmod(at, tile.group) for at in (of_x, of_dy))
        channel, leads = group * tile.group + member, (of_x == 0) & (first_tap + first_octet == 0)
        correlation.put(pixel, tile.terms.taps, channel, bias_sum.get()[offset], leads)
        for octet in range(2 * share.pairs):
            column = (first_octet + octet) * tile.pixels + x_pixel - pixel - grid.skew
            is_tap = (member == x_channel) & kl.within(column, tile.width)
            for row, total in enumerate(sums[octet // 2]):
                tap = (first_tap + row) * tile.width + column
                exists = is_tap & (tile.height % share.height == 0 or first_tap + row < tile.height)
                correlation.put(pixel, tap, channel, total.get()[octet % 2 * 2 + offset], exists)
    correlation.finish()


def _correlate(
    x: kl.Array, pitch: int, stretch: range, dy: list[kl.Value], sums: list[kl.Variable]
) -> None:
    """Tensor cores truncate their sums, so each chain of products is short, and starts at zero."""
    chains: dict[int, kl.Value] = {}
    for row in stretch:
        pixels = _X.load(x, row * pitch)
        for tap in taps_under(row, len(sums), len(dy)):
            chains[tap] = kl.mma(pixels, dy[row - tap], chains.get(tap, kl.zeros(kl.f32, 4)))
            if row - tap == len(dy) - 1 or row == stretch[-1]:
                sums[tap].add(chains.pop(tap))
