"""Seeded random programs over independent rows, to compare one way of running with another.

    program = random_program(seed)
    found = client.jit(program.transformed)(*program.inputs)
    program.assert_close(found, client.run(program.transformed, *program.inputs))

A program is a chain of pieces. Each takes two arrays of the program's shape with values near 1 in
size, and gives another. Wherever a piece selects, its data keeps the candidates far apart, since
a choice that rounding could flip would change a gradient by more than any tolerance.
"""

import math
import random
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np
import optree
from scipy import special

import gradserve
from gradserve import functions

ROW_COUNTS = (1, 2, 7, 33, 64, 129, 300, 517)
ROW_LENGTHS = (1, 2, 3, 4, 5, 8, 12, 16, 17, 31, 32, 33, 64, 96, 100, 128, 129, 257, 360)
MOST_ELEMENTS = 40_000
# Axes n and m count rows. Axes l and k lie within a row.
LAYOUTS = ("nl", "nl", "nl", "nl", "ln", "ln", "n", "nml", "nlm", "lnm", "nlk")
# These are the dtypes of the arithmetic and of the data.
DTYPES = [("float32",) * 2] * 3 + [("float64",) * 2] * 2
DTYPES += [("float32", "float16"), ("float32", "bfloat16")]
TRANSFORMATIONS = ("value", "grad", "grad", "jvp", "hvp")
ROUNDINGS = {"value": 32, "grad": 64, "jvp": 64, "hvp": 128}


class RowProgram(NamedTuple):
    """`function(*arguments)` is plain NumPy, and `argnums` says which are differentiated."""

    description: str
    function: Callable
    arguments: tuple
    argnums: tuple[int, ...]
    transformation: str
    tangents: tuple
    tolerance: float
    elements: int

    @property
    def inputs(self):
        return (*self.arguments, *self.tangents)

    def transformed(self, *inputs):
        """The function under its transformation. It takes `inputs`, and must be traced."""
        arguments, tangents = inputs[: len(self.arguments)], inputs[len(self.arguments) :]
        chosen = tuple(arguments[place] for place in self.argnums)

        def of_chosen(chosen):
            replaced = dict(zip(self.argnums, chosen, strict=True))
            return self.function(*(replaced.get(*pair) for pair in enumerate(arguments)))

        if self.transformation == "grad":
            return gradserve.value_and_grad(of_chosen, has_aux=True)(chosen)
        if self.transformation == "jvp":
            return gradserve.jvp(of_chosen, (chosen,), (tangents,))
        if self.transformation == "hvp":
            return gradserve.hvp(lambda x: of_chosen(x)[0])(chosen, tangents)
        return of_chosen(chosen)

    def allowed_error(self, expected):
        """The terms of a sum may cancel, so the error may grow with the root of their number."""
        largest = float(np.max(np.abs(expected.astype(float))))
        terms = max(1, self.elements / expected.size)
        last_place = float(ml_dtypes.finfo(expected.dtype).eps) * largest
        return self.tolerance * (largest + math.sqrt(terms)) + last_place

    def assert_close(self, found, expected):
        pairs = zip(optree.tree_leaves(found), optree.tree_leaves(expected), strict=True)
        for number, pair in enumerate(pairs):
            ours, theirs = map(np.asarray, pair)
            where = f"result {number} of {self.description}"
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype), where
            error = np.max(np.abs(ours.astype(float) - theirs.astype(float)))
            allowed = self.allowed_error(theirs)
            assert error <= allowed, f"{where} is off by {error:.3g}, over {allowed:.3g}"


class Script:
    """One pass over a program. The first makes up the arguments, and later ones are given them.

    Every pass makes the same choices. A loop's body runs more often on arrays than in a trace, so
    it must neither choose nor ask for arguments.
    """

    def __init__(self, seed, layout, shape, dtypes, given=None):
        self.shape, (self.dtype, self.data_dtype) = shape, map(np.dtype, dtypes)
        self.row_axes = tuple(at for at, letter in enumerate(layout) if letter in "nm")
        self.inner_axes = tuple(at for at, letter in enumerate(layout) if letter in "lk")
        self.arguments, self.shared_places = [], []
        self._given, self._rng = given, np.random.default_rng(seed)
        self._choices = random.Random(f"choices {seed}")

    def pick(self, *options):
        return self._choices.choice(options)

    def axis(self):
        return self.pick(*self.inner_axes)

    def along(self, axis, length=None):
        """The shape of a vector that broadcasts along the axis."""
        return (self.shape[axis] if length is None else length,) + (1,) * (
            len(self.shape) - 1 - axis
        )

    def resized(self, axes, length):
        return tuple(length if at in axes else size for at, size in enumerate(self.shape))

    def argument(self, make, dtype):
        place = len(self.arguments)
        is_first = self._given is None
        self.arguments.append(np.array(make(self._rng), dtype) if is_first else self._given[place])
        return self.arguments[-1]

    def shared(self, *shape):
        """A parameter that all rows share, from -1 to 1."""
        self.shared_places.append(len(self.arguments))
        return self.argument(lambda rng: rng.uniform(-1, 1, shape), self.dtype)

    def data(self, make=None, shape=None):
        """Data of each row, widened to the arithmetic's dtype. By default it is from -1 to 1."""
        make = make or (lambda rng: rng.uniform(-1, 1, shape or self.shape))
        return self.argument(make, self.data_dtype).astype(self.dtype)

    def levels(self, *values):
        return self.data(lambda rng: rng.choice(values, self.shape))

    def indices(self, shape, count):
        dtype = self.pick("int32", "int32", "int64", "uint8" if count < 200 else "int16")
        return self.argument(lambda rng: rng.integers(count, size=shape), dtype)

    def peaks(self, axis):
        """Data in which each running maximum along the axis leads all before it by 1 or more."""

        def make(rng):
            order = rng.random(self.shape).argsort(axis)
            heights = np.where(order < 3, order + 1.0, -1)
            heights[at(axis, 0)] = np.maximum(heights[at(axis, 0)], 0)
            return heights

        return self.data(make)

    def spread(self, x):
        return np.broadcast_to(x, self.shape)


def at(axis, *bounds):
    """An index along one axis: a position, or a slice's bounds."""
    return (slice(None),) * axis + (bounds[0] if len(bounds) == 1 else slice(*bounds),)


def arithmetic(s, x, y):
    return s.pick(
        lambda: x * y + 0.5 * x,
        lambda: x / (1 + y * y) - 0.25 * y,
        lambda: np.tanh(x) + np.expm1(np.tanh(y) / 2),
        lambda: np.log1p(x * x) * np.sqrt(1 + np.tanh(y) ** 2),
        lambda: np.sin(x) * np.cos(y) + np.arctan(x),
        lambda: (1.5 + np.tanh(x)) ** np.tanh(y) - np.tanh(x) ** 3,
        lambda: np.logaddexp(x, y) - 1 / (1 + np.exp(-x)),
        lambda: np.hypot(x, 1 + y * y) / 2 + np.log(2 + np.sin(x)),
    )()


def special_function(s, x, y):
    return s.pick(
        lambda: special.erf(x) + special.expit(y),
        lambda: special.gammaln(2.5 + np.tanh(x)) * y,
        lambda: special.ndtr(x) - special.log_expit(y),
        lambda: special.digamma(3 + np.tanh(x)) + special.xlogy(y, 2 + np.sin(x)),
        lambda: special.log_ndtr(np.tanh(x)) + special.erfc(y),
    )()


def selection(s, x, y):
    def guarded_root():
        side = s.levels(-1, 0, 1)
        return np.where(side > 0, np.sqrt(np.maximum(side, 0) * (1 + x * x)), y)

    return s.pick(
        lambda: np.where(s.data() > 0.25, x, x * y),
        lambda: np.where(s.argument(lambda rng: rng.random(s.shape) < 0.5, bool), np.sin(x), 0.5),
        lambda: np.maximum(np.tanh(x) + s.levels(-2.5, 2.5), np.tanh(y)) / 2,
        lambda: np.minimum(np.sin(x) + s.levels(-1.5, 1.5), 0) + y / 2,
        lambda: 2 * np.clip(0.4 * np.tanh(x) + s.levels(-1, 0, 0, 1), -0.5, 0.5),
        lambda: np.abs(np.tanh(x) + s.levels(-1.5, 1.5)) - 1,
        guarded_root,
    )()


def scalar_parameters(s, x, y):
    gain, offset = s.pick(lambda: (s.shared(), s.shared()), lambda: s.shared(2))()
    return x * np.exp(gain / 2) + offset * np.tanh(y)


def row_data(s, x, y):
    return x * (1 + s.data(shape=s.resized(s.inner_axes, 1)) / 2) + y / 4


def table_lookup(s, x, y):
    size = s.pick(1, 5, 111, 700)
    shape = s.pick(s.shape, s.resized(s.inner_axes, 1))
    if s.pick(False, True):
        return x * s.shared(3, size)[s.indices(shape, 3), s.indices(shape, size)] + x / 2
    return np.tanh(x) + s.shared(size)[s.indices(shape, size)] * y


def noise(s, x, y):
    seed = s.pick(lambda: 11, lambda: s.indices((), 1000))()
    shape = s.pick(s.shape, s.resized(s.inner_axes, 1))
    return x + 0.3 * s.pick(functions.normal, functions.uniform)(seed, shape, s.dtype) * np.tanh(y)


def unrolled_loop(s, x, y):
    rate = s.shared()
    for _ in range(s.pick(2, 5, 12)):
        x = x + 0.1 * (rate * y - np.sin(x))
    return x


def scan_of_turns(s, x, y):
    turns, rate, is_noisy = s.pick(1, 4, 33, 50), s.shared(), s.pick(False, True)

    def turn(carry, number):
        state, total = carry
        state = state + (rate * y - np.tanh(state)) / turns
        if is_noisy:
            state = state + functions.normal((5, number), s.shape, s.dtype) / (3 * turns**0.5)
        return (state, total + np.sin(state) / turns), None

    (state, total), _ = functions.scan(turn, (x, np.zeros_like(x)), np.arange(turns))
    return (state + total) / 2


def across_rows(s, x, y):
    def mean(x):
        return np.mean(x, s.row_axes, keepdims=True)

    return s.pick(
        lambda: x - mean(x) + y / 4,
        lambda: (x - mean(x)) / np.sqrt(1 + np.var(x, s.row_axes, keepdims=True)),
        lambda: x / (1 + np.mean(y * y)),
        lambda: x * np.exp(np.tanh(y)) / mean(np.exp(np.tanh(y))),
    )()


def vector_parameters(s, x, y):
    if s.pick(False, True):
        return x * np.exp(s.shared(*s.along(s.axis())) / 2) + s.shared(*s.along(s.axis()))
    return x + np.tanh(y) * s.shared(*s.resized(s.row_axes, 1))


def shift(s, x, y):
    axis = s.axis()
    by = min(s.pick(1, 1, 2, 7), s.shape[axis] - 1)
    if not by:
        return x + y[at(axis, None, None, -1)] / 2
    head, tail = x[at(axis, None, -by)], x[at(axis, by, None)]
    widths = [(by, 0) if each == axis else (0, 0) for each in range(x.ndim)]
    return s.pick(
        lambda: np.concatenate([np.ones_like(x[at(axis, None, by)]), head], axis),
        lambda: np.concatenate([tail - head, y[at(axis, -by, None)]], axis),
        lambda: np.pad(tail * np.tanh(head), widths) + x / 2,
        lambda: np.pad(head, widths, "edge"),
        lambda: np.roll(x, by, axis) * np.cos(y),
    )()


def strides(s, x, y):
    axis = s.axis()
    column = s.pick(0, -1, s.shape[axis] // 2)
    return s.pick(
        lambda: x[at(axis, None, None, -1)] * np.cos(y),
        lambda: np.concatenate([x[at(axis, None, None, 2)], y[at(axis, 1, None, 2)]], axis),
        lambda: x - np.mean(y[at(axis, None, None, 3)], axis, keepdims=True),
        lambda: x * np.expand_dims(np.cos(x[at(axis, column)]), axis),
        lambda: functions.set_value(x, at(axis, column), y[at(axis, 0)]),
    )()


def lookup_in_row(s, x, y):
    axis = s.axis()
    places = s.indices(s.pick(s.shape, s.resized([axis], 1)), s.shape[axis])
    return np.take_along_axis(x, places, axis) + np.sin(y) / 2


def window_of_table(s, x, y):
    axis = s.axis()
    steps = np.arange(s.shape[axis], dtype="int32").reshape(s.along(axis))
    return x * s.shared(s.shape[axis] + 20)[s.indices(s.resized([axis], 1), 21) + steps] + x / 2


def reduction(s, x, y):
    axis = s.pick(s.axis(), s.inner_axes)
    count = math.prod(np.take(s.shape, np.atleast_1d(axis)).tolist())
    found = s.pick(
        lambda: np.sum(x * np.tanh(y), axis, keepdims=True) / count,
        lambda: np.mean(x * x, axis, keepdims=True) / 2,
        lambda: np.prod(1 + np.tanh(x) / (2 * count), axis, keepdims=True),
        lambda: functions.logsumexp(x, axis, keepdims=True) - math.log(count),
        lambda: np.var(x, axis, keepdims=True),
    )()
    return s.pick(lambda: x - found, lambda: np.tanh(y) * found + x / 2)()


def extreme(s, x, y):
    axis = s.axis()
    ranked = s.peaks(axis) + 0.4 * np.tanh(x)
    found = s.pick(
        lambda: np.max(ranked, axis, keepdims=True),
        lambda: np.min(-ranked, axis, keepdims=True),
        lambda: np.linalg.norm(2 + ranked, np.inf, axis, keepdims=True) - 2,
    )()
    return np.cos(y) * found / 2


def normalised(s, x, y):
    axis = s.axis()
    length, order = s.shape[axis], s.pick(1, 2, 2, 3)
    size = length ** (1 / order)
    return s.pick(
        lambda: functions.softmax(np.tanh(x), axis) * length / 2 + y / 4,
        lambda: np.sum(functions.softmax(x, axis) * y, axis, keepdims=True) + x / 2,
        lambda: x * size / np.linalg.norm(1.5 + np.tanh(x), order, axis, keepdims=True),
    )()


def running(s, x, y):
    axis = s.axis()
    length = s.shape[axis]
    options = {"reverse": s.pick(False, True), "exclusive": s.pick(False, False, True)}
    if s.pick(False, False, False, True):
        options["starts"] = s.argument(lambda rng: rng.random(s.shape) < 0.2, bool)

    def with_zeros():
        kept = s.data(lambda rng: rng.random(s.shape) > 0.5 / length)
        return functions.cumprod(kept * (0.75 + np.tanh(x) / 4), axis, **options) + y / 4

    return s.pick(
        lambda: np.cumsum(x, axis) / length + y / 4,
        lambda: np.cumprod(0.6 + 0.3 * np.tanh(x), axis) + y / 4,
        lambda: functions.cumsum(x * np.tanh(y), axis, **options) / length + x / 4,
        lambda: functions.cumprod(1 + np.tanh(x) / (2 * length), axis, **options) * np.cos(y),
        with_zeros,
    )()


def recurrence(s, x, y):
    axis = s.axis()
    factor = 0.8 * s.pick(lambda: np.tanh(y), lambda: s.shared(*s.along(axis)), s.shared)()
    return functions.linear_recurrence(factor, x, axis, s.pick(False, True)) / 2


def running_maximum(s, x, y):
    axis = s.axis()
    back = at(axis, None, None, s.pick(1, -1))
    ranked = s.peaks(axis) + 0.4 * np.tanh(x)[back]
    if s.pick(False, False, True):
        return np.minimum.accumulate(-ranked, axis)[back] + 1.5
    return np.maximum.accumulate(ranked, axis)[back] - 1.5


def small_product(s, x, y):
    axis = s.axis()
    length, width = s.shape[axis], s.pick(1, 3, 8, 16)
    lanes = np.moveaxis(x, axis, -1)

    def two_layers():
        hidden = np.tanh(lanes @ s.shared(length, width) / length**0.5)
        return np.moveaxis(hidden @ s.shared(length, width).T / width**0.5, -1, axis)

    def with_vector():
        return np.expand_dims(np.tanh(lanes @ s.shared(length) / length**0.5), axis) + y / 2

    def distances():
        gaps = lanes[..., None, :] - s.shared(width, length)
        return np.expand_dims(functions.logsumexp(-np.mean(gaps * gaps, -1), -1), axis) / 2 + y / 2

    return s.pick(two_layers, two_layers, with_vector, with_vector, distances)()


def loop_over_columns(s, x, y):
    axis, rate = s.axis(), s.shared()
    state, states = y[at(axis, 0)], []
    for column in range(count := min(s.shape[axis], s.pick(3, 8, 17))):
        states.append(state := 0.5 * np.tanh(state) * rate + x[at(axis, column)])
    if s.pick(False, True):
        return np.expand_dims(state, axis) / 2 + x / 2
    return np.concatenate([np.stack(states, axis), x[at(axis, count, None)]], axis)


def scan_over_columns(s, x, y):
    axis, rate, is_stacked = s.axis(), s.shared(), s.pick(False, True)

    def turn(state, row):
        column, weight = row
        state = (0.6 + 0.2 * rate) * np.tanh(state) + weight * column
        return state, np.sin(state) if is_stacked else None

    rows = np.moveaxis(x, axis, 0), s.shared(s.shape[axis])
    last, states = functions.scan(turn, y[at(axis, 0)], rows, s.pick(False, True))
    return (np.moveaxis(states, 0, axis) if is_stacked else x / 2) + np.expand_dims(last, axis) / 2


# These also suit rows that are single numbers.
FOR_ANY_ROW = (
    arithmetic,
    special_function,
    selection,
    scalar_parameters,
    row_data,
    table_lookup,
    noise,
    unrolled_loop,
    scan_of_turns,
    across_rows,
)
PIECES = (
    *FOR_ANY_ROW,
    vector_parameters,
    shift,
    strides,
    lookup_in_row,
    window_of_table,
    reduction,
    extreme,
    normalised,
    running,
    recurrence,
    running_maximum,
    small_product,
    loop_over_columns,
    scan_over_columns,
)


def outputs(s, x, needs_total):
    """A sum over all rows and a tuple of per-row results. Either may be left empty."""
    per_row = s.pick(
        lambda: (),
        lambda: (),
        lambda: (x,),
        lambda: (np.mean(x, s.inner_axes),),
        lambda: (x.astype(s.data_dtype), np.sum(x * x, s.inner_axes)),
    )()
    if per_row and not needs_total and s.pick(False, True):
        return None, per_row
    count = math.prod(s.shape[axis] for axis in s.inner_axes)
    total = s.pick(
        lambda: np.sum(x * (1 + s.data() / 2)),
        lambda: np.mean((x - s.data()) ** 2) * (math.prod(s.shape) / 2),
        lambda: np.sum(np.log(1 + np.mean(x * x, s.inner_axes))) * count,
    )()
    return total, per_row


def random_shape(choices, layout):
    while True:
        sizes = {"n": choices.choice(ROW_COUNTS), "l": choices.choice(ROW_LENGTHS)}
        sizes |= {"m": choices.choice((1, 3, 8, 33)), "k": choices.choice((2, 3, 4, 7))}
        if math.prod(shape := tuple(sizes[letter] for letter in layout)) <= MOST_ELEMENTS:
            return shape


def random_program(seed):
    choices = random.Random(seed)
    layout, dtypes = choices.choice(LAYOUTS), choices.choice(DTYPES)
    shape, transformation = random_shape(choices, layout), choices.choice(TRANSFORMATIONS)
    allowed = FOR_ANY_ROW if layout == "n" else PIECES
    # Seeds in a row try every piece.
    pieces = [allowed[seed % len(allowed)], *choices.choices(allowed, k=choices.randrange(4))]
    choices.shuffle(pieces)

    def play(s):
        x, y = s.data(), s.data()
        gain = s.shared(*s.pick((), *map(s.along, s.inner_axes)))
        values = [y, x * (1 + gain / 2)]
        for piece in pieces:
            values.append(s.spread(piece(s, values[-1], s.pick(*values))))
        return outputs(s, values[-1], transformation in ("grad", "hvp"))

    def function(*arguments):
        return play(Script(seed, layout, shape, dtypes, arguments))

    play(first := Script(seed, layout, shape, dtypes))
    # The first parameter always counts. Some programs also differentiate in the rows' own data.
    gain, *others = first.shared_places
    argnums = (0,) * (choices.random() < 0.3) + (gain,)
    argnums += tuple(place for place in others if choices.random() < 0.8)
    rng, tangents = np.random.default_rng([seed, 1]), ()
    if transformation in ("jvp", "hvp"):
        chosen = [first.arguments[place] for place in argnums]
        tangents = tuple(np.array(rng.uniform(-1, 1, x.shape), x.dtype) for x in chosen)
    names = ", ".join(piece.__name__ for piece in pieces)
    return RowProgram(
        f"seed {seed}: {transformation} of {names} on {layout} {shape} in {dtypes[1]}",
        function,
        tuple(first.arguments),
        argnums,
        transformation,
        tangents,
        ROUNDINGS[transformation] * float(np.finfo(dtypes[0]).eps),
        math.prod(shape),
    )
