"""Seeded random kernels, which keep every rule of the language and so have one right result."""

import functools
import operator
import random
from typing import NamedTuple

import numpy as np

import polykern as pk
from polykern import lang as kl
from polykern.core.dtypes import KERNEL_DTYPES

ITEMS, THREADS, INPUT_COLUMNS, OUTPUT_COLUMNS = 128, 64, 128, 1024

DTYPES = tuple(KERNEL_DTYPES)
_COMPUTED = [dtype for dtype in DTYPES if not dtype.is_half] + [kl.f32] * 3 + [kl.f64]
_COUNTERS = kl.i32, kl.u32, kl.i64, kl.u64
_ATOMICS = "add", "min", "max"
_LANES = 1, 1, 1, 2, 3, 4, 4, 5, 8, 16, 17, 32

_COMPARISONS = operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne
_BITWISE = operator.and_, operator.or_, operator.xor
_EXTREMES = kl.minimum, kl.maximum
_ARITHMETIC = operator.add, operator.sub, operator.mul, *_EXTREMES
_DIVISIONS = operator.floordiv, operator.mod
_OF_INTEGERS = *_ARITHMETIC, *_BITWISE, *_DIVISIONS, operator.lshift, operator.rshift
_UNARY = operator.neg, kl.abs, kl.sign, kl.floor, kl.ceil, kl.trunc, kl.round
_MATHS = kl.exp, kl.exp2, kl.expm1, kl.log, kl.log2, kl.log1p, kl.tanh, kl.sigmoid, kl.erf, kl.sin


class Recipe(NamedTuple):
    seed: int
    cooperative: bool = False
    """Whether threads work together, as only a GPU's can."""
    statements: int = 24
    sweeps: bool = False
    """Whether it starts with each binary operator on each dtype, since chance misses some."""

    @property
    def fuses(self):
        """Whether it may use kl.fma, which SSE2 rounds twice."""
        return self.seed % 3 == 2

    @property
    def is_aligned(self):
        return self.seed % 2 == 1


def edge_values(dtype):
    if dtype is kl.boolean:
        return [False, True]
    if dtype.is_integer:
        low, high = dtype.limits
        near = 0, 1, 2, 3, 7, -1, -2, 31, 32, 63, 64, 127, 128, 2049, 2**24 + 1, 2**53 + 1
        return [n for n in (*near, low, low + 1, high, high - 1) if low <= n <= high]
    sizes = 0.0, 0.5, 1.0, 1.5, 2.5, 3.0, 255.5, 65504.0, 65520.0, 2.0**31, 2.0**63, 2.0**64, 1e38
    tiny = 2.0**-24, 2.0**-25, 1e-40, 5e-324
    return [np.nan, *(sign * size for size in (*sizes, *tiny, np.inf) for sign in (1, -1))]


def inputs_of(recipe):
    """An array of each dtype, mixing edge values, small numbers and any bits."""
    rng, shape, arrays = np.random.default_rng(recipe.seed), (ITEMS, INPUT_COLUMNS), []
    for dtype in DTYPES:
        with np.errstate(all="ignore"):
            edges = np.array(edge_values(dtype), float if dtype.is_float else dtype.numpy)
            array = rng.choice(edges, shape).astype(dtype.numpy)
            small = (rng.standard_normal(shape) * 9).astype(float if dtype.is_float else int)
            if dtype is not kl.boolean:
                bits = np.frombuffer(rng.bytes(array.nbytes), dtype.numpy).reshape(shape)
                array = np.choose(
                    rng.integers(0, 3, shape), [array, small.astype(bits.dtype), bits]
                )
        arrays.append(array.astype(dtype.numpy))
    return arrays


def _settled(value):
    """The sign and payload of a NaN may differ between devices."""
    return kl.where(kl.isnan(value), 1.0, value) if value.dtype.is_float else value


class _Author:
    """Writes one thread's statements. Its choices must not depend on the target."""

    def __init__(self, recipe, inputs, outputs, totals):
        self.recipe, self.dice = recipe, random.Random(recipe.seed)
        self.thread = kl.thread_id() if kl.target().model == "simt" else 0
        self.item = kl.task_id() * kl.thread_count() + self.thread
        self.inputs, self.outputs = ({a.dtype: a for a in of} for of in (inputs, outputs))
        self.totals = {total.dtype: total for total in totals}
        self.columns = dict.fromkeys(DTYPES, 0)
        self.values, self.variables, self.locals = [], [], 0
        self.depth, self.left = 0, recipe.statements
        self.together = "task"
        """Who is sure to be here with this thread: its "task", its "warp", or None."""

    def pick(self, *choices):
        return self.dice.choice(choices)

    def block(self, length, *known, together=None):
        outer = self.values, self.variables, self.together
        self.values, self.variables = [*self.values, *known], list(self.variables)
        self.together, self.depth = together, self.depth + 1
        for _ in range(length):
            self.left -= 1
            self.statement()
        self.values, self.variables, self.together = outer
        self.depth -= 1

    def statement(self):
        kinds = [self.binary] * 5 + [self.unary, self.convert, self.rearrange, self.assign] * 2
        kinds += [self.compare, self.bitcast, self.atomic, self.private_memory]
        if self.depth < 4 and self.left > 0:
            kinds += [self.branch, self.loop] * 2
        if self.recipe.cooperative and self.together:
            kinds += [self.exchange] * 3 + [self.shared_memory] * 3 * (self.together == "task")
        value = self.pick(*kinds)()
        if value is not None:
            self.values.append(value)
            if self.dice.random() < 0.7:
                self.record(value)

    # Operands

    def value(self, dtype=None, lanes=None):
        """An earlier value, made to fit, or else a new one from memory."""
        if not self.values or self.dice.random() < 0.35:
            found = self.load(dtype or self.pick(*_COMPUTED), lanes or self.pick(*_LANES))
        else:
            found = self.pick(*self.values[-6:])
        found = found.to(dtype or (kl.f32 if found.dtype.is_half else found.dtype))
        return found.pick([lane % found.lanes for lane in range(lanes or found.lanes)])

    def like(self, value):
        if self.dice.random() < 0.3:
            return self.pick(*edge_values(value.dtype))
        return self.value(value.dtype, self.pick(value.lanes, value.lanes, 1))

    def below(self, limit, lanes=1):
        return (self.value(kl.u32, lanes) % limit).to(self.item.dtype)

    def flag(self, lanes=1):
        return self.load(kl.boolean, lanes, plain=True)

    def mask(self, lanes):
        return self.flag(self.pick(1, lanes)) if self.dice.random() < 0.3 else True

    def load(self, dtype, lanes, plain=False):
        source, step = self.inputs[dtype], 16 if self.recipe.is_aligned else 1
        start = self.dice.randrange(0, INPUT_COLUMNS - lanes, step)
        way = None if plain else self.pick(None, None, "masked", "span", "gather")
        if way == "gather" and lanes <= 8:
            columns = self.load(kl.u8, lanes, plain=True) % INPUT_COLUMNS
            return source.load(self.item, columns, mask=self.mask(lanes))
        if way in ("masked", "span"):
            length = self.load(kl.u8, 1, True).to(self.item.dtype) % (lanes + 1)
            span = kl.Span(start, lanes, length if way == "span" else None)
            fill = self.pick(None, *edge_values(dtype)[:2])
            return source.load(self.item, span, mask=self.mask(lanes), fill=fill)
        return source.load(self.item, start, lanes=lanes)

    def record(self, value):
        start = self.columns[value.dtype]
        self.columns[value.dtype] += -(-value.lanes // 16) * 16 + (not self.recipe.is_aligned)
        if self.columns[value.dtype] <= OUTPUT_COLUMNS:
            length = self.below(value.lanes + 1) if self.dice.random() < 0.2 else None
            span = kl.Span(start, value.lanes, length)
            self.outputs[value.dtype].store(self.item, span, value, mask=self.mask(value.lanes))

    # Arithmetic

    def sweep(self):
        for dtype in (d for d in DTYPES if d is not kl.boolean and not d.is_half):
            operands = [self.inputs[dtype].load(self.item, at, lanes=2) for at in (0, 2)]
            others = _OF_INTEGERS if dtype.is_integer else (*_ARITHMETIC, operator.truediv)
            for functions in (_COMPARISONS, others):
                self.record(kl.concat([function(*operands) for function in functions]))

    def binary(self):
        left = self.value()
        if left.dtype is kl.boolean:
            function = self.pick(*_BITWISE, *_EXTREMES)
        elif left.dtype.is_integer:
            function = self.pick(*_OF_INTEGERS)
        elif self.recipe.fuses and self.dice.random() < 0.3:
            return kl.fma(left, self.like(left), self.like(left))
        elif self.dice.random() < 0.1:
            return kl.copysign(left, _settled(self.value(left.dtype, left.lanes)))
        else:
            costly = (*_DIVISIONS, kl.pow) if self.recipe.fuses and left.lanes <= 2 else ()
            function = self.pick(*_ARITHMETIC, operator.truediv, *costly)
        return function(*self.dice.sample([left, self.like(left)], 2))

    def unary(self):
        value = self.value()
        if not value.dtype.is_float:
            return self.pick(operator.invert, *_UNARY * value.dtype.is_integer)(value)
        maths = _MATHS if self.recipe.fuses and value.lanes <= 4 else ()
        return self.pick(*_UNARY, kl.sqrt, kl.rsqrt, kl.isnan, kl.isinf, kl.isfinite, *maths)(value)

    def compare(self):
        left = self.value()
        comparison = self.pick(*_COMPARISONS[4 if left.dtype is kl.boolean else 0 :])
        holds = comparison(left, self.like(left))
        chosen = self.value(self.pick(*DTYPES), self.pick(1, left.lanes))
        return self.pick(holds, kl.where(holds, chosen, self.like(chosen)))

    def convert(self):
        return self.value(self.pick(*DTYPES)).to(self.pick(*DTYPES))

    def bitcast(self):
        value = _settled(self.value(self.pick(*(d for d in DTYPES if d is not kl.boolean))))
        size = value.lanes * value.dtype.itemsize
        fitting = [d for d in DTYPES if size % d.itemsize == 0 and size // d.itemsize <= 64]
        return value.bitcast(self.pick(*(d for d in fitting if d is not kl.boolean)))

    def rearrange(self):
        value = self.value()
        way = self.pick("pick", "reduce", *["concat", "interleave"] * (value.lanes <= 16))
        if way == "pick":
            return value.pick(self.dice.choices(range(value.lanes), k=self.pick(*_LANES)))
        if way == "reduce":
            return kl.reduce(value, self.combiner(value))
        if way == "concat":
            return kl.concat([value, self.value(value.dtype, self.pick(*_LANES))])
        return kl.interleave([value, self.value(value.dtype, value.lanes)])

    def combiner(self, value):
        return self.pick(*(_BITWISE if value.dtype is kl.boolean else _ARITHMETIC))

    # Control

    def assign(self):
        if not self.variables or self.dice.random() < 0.2:
            self.variables.append(kl.var(self.value()))
        variable = self.pick(*self.variables)
        held = variable.get()
        variable.set(self.combiner(held)(held, self.like(held)))
        return self.pick(held, variable.get())

    def count(self, limit):
        """A number below `limit`, and who shares it."""
        together = self.pick(None, "warp", "task") if self.recipe.cooperative else None
        if together is None:
            return self.below(limit), None
        row = kl.task_id() if together == "task" else self.item // 32
        number = self.inputs[kl.u8].load(row, self.dice.randrange(INPUT_COLUMNS))
        shared = self.together if together == "task" else self.together and together
        return number.to(self.item.dtype) % limit, shared

    def branch(self):
        self.assign()
        number, together = self.count(2)
        with kl.when(number == 0):
            self.block(self.pick(0, 1, 2, 3), together=together)
        if self.dice.random() < 0.5:
            with kl.otherwise():
                self.block(self.pick(1, 2), together=together)
        return self.pick(*self.variables).get()

    def loop(self):
        self.assign()
        (stop, together), length = self.count(6), self.pick(1, 2, 3)
        way = self.pick("loop", "while", "spans")
        if way == "loop":
            for turn in kl.loop(self.pick(0, 1, -2), stop, self.pick(1, 1, 2, 3)):
                self.block(length, turn.to(kl.i64), together=together)
        elif way == "while":
            turns = kl.var(stop)
            for _ in kl.loop_while(lambda: turns.get() > 0):
                turns.add(-1)
                self.block(length, together=together)
        else:
            source = self.inputs[self.pick(*DTYPES)]
            for span in kl.spans(stop * 3, self.pick(2, 4, 8)):
                self.block(1, source.load(self.item, span), together=together)
        return self.pick(*self.variables).get()

    # Memory, and other threads

    def atomic(self):
        """Only a thread's own element has a fixed old value."""
        dtype, kind = self.pick(*_COUNTERS), self.pick(*_ATOMICS)
        value = self.value(dtype, 1)
        self.totals[dtype].atomic(kind, _ATOMICS.index(kind), self.below(4), value)
        return self.outputs[dtype].atomic(kind, self.item, OUTPUT_COLUMNS, value)

    def filled_local(self):
        """A local array with a row for each thread, while there is room for one."""
        self.locals += 1
        if self.locals > 8:
            return None
        value = self.value(self.pick(*DTYPES), self.pick(1, 2, 3, 4))
        memory = kl.local(value.dtype, kl.thread_count(), value.lanes, aligned=value.lanes)
        memory.store(self.thread, 0, value)
        return memory

    def private_memory(self):
        if not (memory := self.filled_local()):
            return None
        lanes, value = memory.shape[1], self.value(memory.dtype, 1)
        memory.store(self.thread, self.below(lanes), value, mask=self.mask(1))
        return memory.load(self.thread, 0, lanes=lanes)

    def shared_memory(self):
        if not (memory := self.filled_local()):
            return None
        kl.barrier()
        value = memory.load(self.below(THREADS), 0, lanes=memory.shape[1])
        kl.barrier()
        return value

    def exchange(self):
        reductions = [kl.warp_reduce, *[kl.block_reduce] * (self.together == "task")]
        if self.dice.random() < 0.3:
            value = self.value(lanes=1)
            return self.pick(*reductions)(value, self.combiner(value))
        return kl.exchange(self.value(self.pick(*DTYPES), self.pick(1, 1, 2)), self.below(32))


@kl.kernel
def random_kernel(inputs, outputs, totals, *, recipe):
    author = _Author(recipe, inputs, outputs, totals)
    if recipe.sweeps:
        author.sweep()
    while author.left > 0:
        author.left -= 1
        author.statement()


@functools.partial(pk.Operator, listed=False)
def _run_recipe(*arrays, recipe):
    return pk.Call(arrays[len(DTYPES) :], arrays=arrays, recipe=recipe)


@_run_recipe.planner()
def _plan(call, target):
    lanes, count = 16 if call.recipe.is_aligned else 1, len(DTYPES)
    views = tuple(a.aligned(lanes).pin(sizes=[0, 1], strides=[0]) for a in call.arrays)
    groups = views[:count], views[count : 2 * count], views[2 * count :]
    threads = THREADS if target.model == "simt" else 1
    kernel = random_kernel(*groups, recipe=call.recipe)
    return pk.Plan([pk.Launch(kernel, ITEMS // threads, threads)])


def results_of(recipe, engine):
    outputs = [np.zeros((ITEMS, OUTPUT_COLUMNS + 16), dtype.numpy) for dtype in DTYPES]
    totals = [np.zeros((len(_ATOMICS), 4), dtype.numpy) for dtype in _COUNTERS]
    return engine(_run_recipe, *inputs_of(recipe), *outputs, *totals, recipe=recipe)


def difference(found, expected):
    """The first element whose bits differ, taking all NaNs as one, or None."""
    for ours, theirs in zip(found, expected, strict=True):
        bits = f"u{ours.itemsize}"
        with np.errstate(invalid="ignore"):
            wrong = (ours.view(bits) != theirs.view(bits)) & ((ours == ours) | (theirs == theirs))
        if wrong.any():
            at = tuple(np.argwhere(wrong.T)[0].tolist()[::-1])
            return f"{ours.dtype}{list(at)} is {ours[at]}, and should be {theirs[at]}"
    return None
