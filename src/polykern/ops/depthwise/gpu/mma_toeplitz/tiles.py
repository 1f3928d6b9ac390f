"""How the tensor-core kernels see a tile.

Shared memory holds rows of octets. An octet is eight elements: 8 / g adjacent pixels of a group of
g channels, where g is 1 for planes and more where channels are adjacent. A warp works on sixteen
octets of a row at once, its slots, which lie side by side and then in further images.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from polykern import lang as kl
from polykern.core.integers import ceil_div, round_up
from polykern.ops.depthwise.gpu.boxes import Box, Walk
from polykern.ops.depthwise.gpu.tiling import Terms

OCTET = 8
SLOTS = 16
_OCTETS_IN_BANKS = 8


class OctetTile(NamedTuple):
    """A warp takes `rows` rows of slots, of one of the block's groups of channels."""

    rounding: kl.DType
    height: int
    width: int
    """Of the filter."""
    reach: int
    """How many source octets a result's octet depends on."""
    group: int
    groups: int
    across: int
    """Slots side by side in one image."""
    rows: int
    bands: int
    """Sets of `rows` rows. Each has its own warps, except for the weight gradient."""
    source: Walk
    dest: Walk

    @property
    def pixels(self) -> int:
        return OCTET // self.group

    @property
    def channels(self) -> int:
        return self.groups * self.group

    @property
    def source_box(self) -> Box:
        return self._box(self.height - 1, self.reach - 1)

    @property
    def dest_box(self) -> Box:
        return self._box(0, 0)

    def _box(self, more_rows: int, more_octets: int) -> Box:
        """The pitches spread a warp's slots, and a pixel's groups, over the banks."""
        images, rows = SLOTS // self.across, self.bands * self.rows + more_rows
        octets = self.across + more_octets
        image = _padded(rows * octets, self.across)
        pitches = octets, image, _padded(images * image, max(_OCTETS_IN_BANKS // self.groups, 1))
        shape = images, self.channels, rows, octets * self.pixels, more_octets * self.pixels
        return Box(*shape, self.group, *(OCTET * pitch for pitch in pitches))

    def offset(self, box: Box, group: kl.Value, slot: kl.Value, element: kl.Value) -> kl.Value:
        """Where an element of a slot's octets lies in the first row of a box."""
        image, octet = kl.divmod(slot, self.across)
        return group * box.group_pitch + image * box.image_pitch + octet * OCTET + element

    @property
    def terms(self) -> Terms:
        """A tap's gradient has a term for each pixel of an octet."""
        return Terms(self.pixels, self.height, self.width, self.channels)


def _padded(octets: int, step: int) -> int:
    """The next odd multiple of `step`, unless a step fills the banks anyway."""
    return octets if step >= _OCTETS_IN_BANKS else round_up(octets + step, 2 * step) - step


class Share(NamedTuple):
    """The part of the filter whose gradient one warp holds: some rows, by some pairs of octets."""

    height: int
    pairs: int

    def counts(self, tile: OctetTile) -> tuple[int, int]:
        return ceil_div(tile.height, self.height), ceil_div(tile.reach, 2 * self.pairs)

    def source_box(self, tile: OctetTile) -> Box:
        """That of a filter made up of whole shares."""
        down, across = self.counts(tile)
        return tile._replace(height=down * self.height, reach=across * 2 * self.pairs).source_box

    def elements(self, tile: OctetTile) -> int:
        """The shared memory for both boxes, and later for the terms in float32."""
        return max(self.source_box(tile).size + tile.dest_box.size, 2 * tile.terms.size)


def stretches(height: int, rows: int, top: kl.Value, size: kl.Value) -> Iterator[range]:
    """The source rows under `rows` rows of results, skipping a margin that is all padding."""
    above = (height - 1) // 2
    yield range(above, above + rows)
    for margin in (range(above), range(above + rows, rows + height - 1)):
        if margin:
            with kl.when((top + margin.stop > 0) & (top + margin.start < size)):
                yield margin


def taps_under(row: int, height: int, rows: int) -> range:
    """The filter's rows that join a source row to one of `rows` rows of results."""
    return range(max(row - rows + 1, 0), min(row + 1, height))
