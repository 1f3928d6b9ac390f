"""The first reading of top_p on long rows: a histogram of masses, by depth below the row's peak."""

from __future__ import annotations

from typing import Any, NamedTuple

from polykern import lang as kl
from polykern.core.dtypes import f64, i32, i64, u32
from polykern.core.targets import WARP
from polykern.ops import prefix
from polykern.ops.sampling import cuts as selection
from polykern.ops.sampling import exact, tiles
from polykern.ops.sampling.rankings import ByWeight, open_cut
from polykern.ops.sampling.rows import TILE, Row, greater, lesser
from polykern.ops.sampling.tiles import SQUAD, Level

THREADS = 256

_CPU_LANES, _CPU_STEP = 16, 64


class Nucleus(NamedTuple):
    ranking: ByWeight
    scales: Any
    """For each row, what turns a distance from its peak into bins."""
    histograms: Any
    """(rows, copies, bins). A CPU's tasks have a copy each, and a GPU's add to one."""
    bands: Any
    """(rows, 2): the least value that is surely kept, and the least that is in doubt."""
    owed: Any
    """For each row, the mass that the items in doubt must make up."""
    doubts: Any
    """(rows, 1 + most): how many items are in doubt, and their indices."""

    @property
    def bins(self) -> Any:
        return self.histograms.shape[2]

    @property
    def deepest(self) -> Any:
        """This bin has all the items that are too light for top_p to reach."""
        return self.bins - 1

    @property
    def most_in_doubt(self) -> Any:
        return self.doubts.shape[1] - 1


class Depths:
    """A row's values as places on the scale of bins. A greater value is never deeper."""

    def __init__(self, nucleus: Nucleus, number: kl.Value, cuts: kl.In) -> None:
        rows, whole = nucleus.ranking.rows, nucleus.ranking.whole
        assert whole is not None
        self.row = Row(rows, number, cuts)
        self.least, self.row.least = self.row.least, None  # min_p comes after top_p
        if not rows.has_floor:
            self.row.cut = None
        self._deepest = float(nucleus.deepest)
        self.peak, self._scale = whole.peaks.load(number, 0), nucleus.scales.load(number)

    def __call__(self, values: kl.Value) -> kl.Value:
        if self.row.rows.logits:
            place = self.row.log_masses(values, self.peak) * -self._scale
        else:  # the bits of a float are nearly its logarithm
            word = i32 if values.dtype.bits == 32 else i64
            distance = self.peak.bitcast(word) - kl.abs(values).bitcast(word)
            place = distance.to(values.dtype) * self._scale
        return lesser(place, self._deepest)

    def least_above(self, depth: kl.Value) -> kl.Value:
        """The least value that is less deep than this, or else one that is above the peak."""
        real = self.peak.dtype
        lowest, highest = map(exact.ordered_bits, (kl.constant(self.row.empty, real), self.peak))

        def height(bits: kl.Value) -> kl.Value:
            return -self(exact.from_ordered_bits(bits, real))

        found = prefix.first_above(height, lowest + 1, highest + 1, -depth.to(real))
        return exact.from_ordered_bits(found, real)


def _has_nucleus(row: Row, good: kl.Value) -> kl.Value:
    return good & (row.top_p.to(f64) < 1) & ~row.is_greedy()


@kl.kernel
def set_scales(nucleus: Nucleus, level: Level, cuts: kl.Out) -> None:
    """Items lighter than (1 - top_p) of the mean hold too little to matter, even all together."""
    number, rows, whole = kl.task_id(), nucleus.ranking.rows, nucleus.ranking.whole
    assert whole is not None
    row, lanes = Row(rows, number), 4 if kl.thread_count() > 1 else 16
    peak, _ = open_cut(row, level, whole, cuts)
    masses = kl.var(kl.zeros(rows.real, lanes))
    for start in kl.loop(prefix.thread() * lanes, level.peaks.shape[1], kl.thread_count() * lanes):
        span = kl.Span(start, lanes, level.peaks.shape[1] - start)
        masses.add(row.masses(level.peaks.load(number, span, fill=row.empty), peak))
    # The tiles' peaks hold no more than the total, unless top_k drops some.
    known = kl.block_reduce(kl.sum(masses.get())).to(f64)
    items = rows.length.to(f64)
    if rows.top_k is not None:
        known = kl.where(row.most_kept() < rows.length.to(i64), 1.0, known)
        items = lesser(row.most_kept().to(f64), items)
    bits = exact.log2(items / (greater(known, 1.0) * greater(1 - row.top_p.to(f64), 1e-9))) + 0.25
    if not rows.logits:
        stretch = 1.0 if row.temperature is None else row.temperature.to(f64)
        bits *= stretch * 2.0 ** exact.FORMATS[rows.real].fraction_bits
    scale = lesser(greater(nucleus.deepest / bits, 1e-30), 1e6)
    with kl.when(prefix.thread() == 0):
        nucleus.scales.store(number, scale.to(rows.real))
        nucleus.doubts.store(number, 0, 0)
    if kl.thread_count() > 1:
        for place in kl.loop(kl.thread_id(), nucleus.bins, kl.thread_count()):
            nucleus.histograms.store(number, 0, place, 0)


def _weighed(
    nucleus: Nucleus, depths: Depths, values: kl.Value, spare: kl.Value
) -> tuple[kl.Value, kl.Value]:
    """The bins of some items, and their `whole_masses` before those are truncated.

    The deepest go to `spare` bins past the last, so that their additions do not queue for one.
    """
    row = depths.row
    scaled = row.masses(values, depths.peak) * nucleus.ranking.unit.to(values.dtype)
    places = depths(values).to(i32, saturate=False)
    masses = kl.where(values > row.empty, greater(scaled, 1.0), 0.0)
    return kl.where(places < nucleus.deepest, places, spare + nucleus.bins), masses


def _tally_on_gpu(nucleus: Nucleus, depths: Depths, part: kl.Value, parts: kl.Value) -> None:
    """Shared memory adds only 32 bits natively, so a bin is two words."""
    row, peaks, thread = depths.row, nucleus.ranking.peaks, kl.thread_id()
    words, squads = kl.local(u32, 2, nucleus.bins + WARP), THREADS // SQUAD
    for place in kl.loop(thread, nucleus.bins + WARP, THREADS):
        words.store(0, place, 0)
        words.store(1, place, 0)
    kl.barrier()
    for tile in kl.loop(part * squads + thread // SQUAD, peaks.shape[1], parts * squads):
        is_kept = row.cut is None or row.keeps(peaks.load(row.number, tile), tile * TILE)
        with kl.when(is_kept):
            values = tiles.tile_values(row, tile)
            places, masses = _weighed(nucleus, depths, values, thread.to(i32) % WARP)
            places, masses = places.to(thread.dtype), masses.to(i64, saturate=False)
            lows, lanes = masses.to(u32), range(masses.lanes)
            # All the low words go first, so that no addition waits for the one before.
            olds = kl.vector([words.atomic("add", 0, places[at], lows[at]) for at in lanes])
            highs = (masses >> 32).to(u32) + (olds + lows < lows).to(u32)
            for at in lanes:
                words.atomic("add", 1, places[at], highs[at])
    kl.barrier()
    for place in kl.loop(thread, nucleus.bins + WARP, THREADS):
        mass = words.load(0, place).to(i64) | words.load(1, place).to(i64) << 32
        with kl.when(mass != 0):
            nucleus.histograms.atomic(
                "add", row.number, 0, kl.minimum(place, nucleus.deepest), mass
            )


def _tally_on_cpu(nucleus: Nucleus, depths: Depths, part: kl.Value, parts: kl.Value) -> None:
    """The vector units find a tile's masses and bins, while the scalar ones add the last tile's."""
    row, peaks, lanes = depths.row, nucleus.ranking.peaks, _CPU_LANES
    bins = kl.local(i64, nucleus.bins + lanes)
    held = i64 if "masks" in kl.target().features else row.rows.real  # AVX2 converts one by one
    places, masses = (kl.local(dtype, TILE, aligned=lanes) for dtype in (i32, held))

    def add(first: kl.Index, count: int) -> None:
        for at in range(count):
            place = places.load(first + at).to(u32).to(i64)
            bins.store(place, bins.load(place) + masses.load(first + at).to(i64, saturate=False))

    for array in bins, places, masses:
        for start in kl.loop(0, array.shape[0], lanes):
            array.store(start, kl.zeros(array.dtype, lanes))
    share = kl.divmod(peaks.shape[1] + parts - 1, parts)[0]
    for tile in kl.loop(part * share, kl.minimum((part + 1) * share, peaks.shape[1])):
        with kl.when(row.keeps(peaks.load(row.number, tile), tile * TILE)):
            for start in kl.loop(0, TILE, _CPU_STEP):
                values = row.values([tile * TILE + start], _CPU_STEP)
                near, scaled = _weighed(nucleus, depths, values, kl.iota(i32, _CPU_STEP) % lanes)
                add(start, _CPU_STEP)
                masses.store(start, scaled.to(held, saturate=False))
                places.store(start, near)
    for start in kl.loop(0, TILE, lanes):
        add(start, lanes)
    bins.store(nucleus.deepest, kl.sum(bins.load(nucleus.bins, lanes=lanes)))
    for start in kl.loop(0, nucleus.bins, lanes):
        nucleus.histograms.store(row.number, part, start, bins.load(start, lanes=lanes))


@kl.kernel
def tally(nucleus: Nucleus, cuts: kl.In, parts: kl.Value) -> None:
    number, part = kl.divmod(kl.task_id(), parts)
    depths, good = Depths(nucleus, number, cuts), nucleus.ranking.row(number).good
    with kl.when(_has_nucleus(depths.row, good)):
        (_tally_on_gpu if kl.thread_count() > 1 else _tally_on_cpu)(nucleus, depths, part, parts)


def _running_totals(nucleus: Nucleus, number: kl.Value) -> tuple[kl.In, kl.Value]:
    """Of a row's bins, and the last of them."""
    histograms = nucleus.histograms[number]
    ends = kl.local(i64, nucleus.bins, aligned=_CPU_LANES)
    if kl.thread_count() > 1:
        return ends, prefix.scan_into(ends, nucleus.bins, lambda place: histograms.load(0, place))
    for start in kl.loop(0, nucleus.bins, _CPU_LANES):
        masses = kl.var(kl.zeros(i64, _CPU_LANES))
        for copy in kl.loop(histograms.shape[0]):
            masses.add(histograms.load(copy, start, lanes=_CPU_LANES))
        ends.store(start, masses.get())
    return ends, prefix.scan_into(ends, nucleus.bins, ends.load)


@kl.kernel
def choose_bin(nucleus: Nucleus, cuts: kl.In) -> None:
    """Find the bin in which the total reaches top_p, as a band of values."""
    number = kl.task_id()
    depths, goal = Depths(nucleus, number, cuts), kl.var(kl.zeros(i64))
    row, place = depths.row, kl.var(kl.zeros(number.dtype))
    has_nucleus = _has_nucleus(row, nucleus.ranking.row(number).good)
    with kl.when(has_nucleus):
        ends, total = _running_totals(nucleus, number)
        prefix.synchronise()
        goal.set(selection.mass_to_keep(total, row.top_p.to(f64)))
        place.set(prefix.first_above(ends.load, 0, nucleus.deepest, goal.get() - 1))
        goal.add(-ends.load(place.get() - 1, mask=place.get() > 0))
    nucleus.owed.store(number, goal.get(), mask=prefix.thread() == 0)
    for side in kl.loop(prefix.thread(), 2, kl.thread_count()):
        least = kl.var(kl.constant(row.empty, row.rows.real))
        with kl.when(has_nucleus):
            least.set(depths.least_above(place.get() + side))
        nucleus.bands.store(number, side, least.get())
