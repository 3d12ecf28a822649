"""Writes a thread's code as LLVM's, in which each value is a vector with a lane for each thread."""

import struct
from collections import Counter
from collections.abc import Iterable, Sequence

import numpy as np

from gradserve_compiler.codegen.kernel import Thread
from gradserve_compiler.codegen.ordering import Ordered, ordered
from gradserve_compiler.codegen.patterns import Patterns
from gradserve_compiler.codegen.scalars import F4, F8, I4, I8, Code, Scalar, Scope, machine_type
from gradserve_compiler.codegen.vector_math import DRAWS
from gradserve_core.dtypes import BFLOAT16, MASK, DType
from gradserve_kernels.generated import ENTRY

# By op: the instruction for floats, and the one for integers and masks.
_BINARY = {
    "add": ("fadd", "add"),
    "subtract": ("fsub", "sub"),
    "multiply": ("fmul", "mul"),
    "divide": ("fdiv", ""),
    "quotient": ("", "udiv"),
    "modulo": ("", "urem"),
    "less": ("fcmp olt", "icmp slt"),
    "less_equal": ("fcmp ole", "icmp sle"),
    "equal": ("fcmp oeq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne"),
    "shift_left": ("", "shl"),
    "shift_right": ("", "ashr"),
    **{f"{kind}_{op}": ("", op) for kind in ("logical", "bitwise") for op in ("and", "or", "xor")},
}
_INTRINSICS = {"abs": "fabs", "multiply_add": "fmuladd"}
_INTRINSICS |= {op: op for op in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign")}
# These call the C library for each lane.
LIBRARY = {"power": "pow", "arcsin": "asin", "arccos": "acos", "arctan": "atan", "arctan2": "atan2"}
LIBRARY |= {"arcsinh": "asinh", "arccosh": "acosh", "arctanh": "atanh"}
LIBRARY |= {op: op for op in ("sin", "cos", "tan", "sinh", "cosh", "exp2", "hypot", "cbrt")}
LIBRARY |= {op: op for op in ("log10", "erf", "erfc", "fmod", "nextafter")}
OPS = {*_BINARY, *_INTRINSICS, *LIBRARY, "negative", "logical_not", "maximum", "minimum"}
OPS |= {"keep", "select", "absorbing_multiply"}
# Elements are loaded in pieces of at least so many, at most so far apart. Others are gathered.
LEAST_PIECE, MOST_STRIDE = 4, 4
# Most CPUs gather and scatter one lane at a time, and LLVM takes minutes over a thousand such
# sequences in one function. So after this many of a kind, the rest are calls to one copy.
MOST_INLINE = 64
# This is ample for the function that makes a random number.
MOST_DRAW_STATEMENTS = 1000
# Without these, LLVM leaves a CPU's widest vectors unused.
_WIDTHS = '"min-legal-vector-width"="512" "prefer-vector-width"="512"'
_ATTRIBUTES = f"attributes #0 = {{ nounwind {_WIDTHS} }}"


def llvm_source(thread: Thread, code: Ordered) -> str:
    return _Source(code, thread.tiling.threads, {}).text()


def _element(dtype: DType) -> str:
    floats = {F4: "float", F8: "double", np.dtype("f2"): "half"}
    return "i1" if dtype == MASK else floats.get(dtype, f"i{8 * dtype.itemsize}")


def _stored(dtype: DType) -> str:
    return "i8" if dtype == MASK else _element(dtype)


def _suffix(element: str) -> str:
    return {"float": "f32", "double": "f64", "half": "f16"}.get(element, element)


class _Source:
    """Writes one function. Operands are passed around as text that has their type in front.

    `declared` gathers the text of the other functions that it needs.
    """

    def __init__(self, code: Ordered, lanes: int, declared: dict[str, None]) -> None:
        self._code, self._lanes, self._declared = code, lanes, declared
        self._patterns = Patterns(self._lanes)
        self._values: dict[Scalar, str] = {}
        self._uses, self._copies = Counter[str](), dict[str, str]()
        self._allocations, self._lines = list[str](), list[str]()

    def text(self) -> str:
        kernel = self.definition(f"void @{ENTRY}(ptr noalias %words)")
        return "\n".join([kernel, *self._declared, _ATTRIBUTES])

    def definition(self, head: str, result: Scalar | None = None) -> str:
        self._body(self._code.top)
        end = f"ret {self._values[result] if result else 'void'}\n}}"
        return "\n".join([f"define {head} #0 {{\nentry:", *self._allocations, *self._lines, end])

    def _add(self, kind: str, instruction: str) -> str:
        self._lines.append(f"%t{len(self._lines)} = {instruction}")
        return f"{kind} %t{len(self._lines) - 1}"

    def _vector(self, element: str, lanes: int = 0) -> str:
        return f"<{lanes or self._lanes} x {element}>"

    def _numbers(self, element: str, numbers: Iterable[object]) -> str:
        items = [f"{element} {each}" for each in numbers]
        return f"{self._vector(element, len(items))} <{', '.join(items)}>"

    def _constant(self, number: float, dtype: DType) -> str:
        is_float = dtype.kind == "f"
        text = f"0x{struct.pack('>d', number).hex()}" if is_float else int(number)
        return self._numbers(_element(dtype), [text] * self._lanes)

    def _shuffled(self, x: str, element: str, sources: Iterable[int]) -> str:
        order = self._numbers("i32", listed := list(sources))
        return self._add(
            self._vector(element, len(listed)), f"shufflevector {x}, {_kind(x)} poison, {order}"
        )

    def _splat(self, x: str) -> str:
        one = self._vector(element := _kind(x), 1)
        return self._shuffled(self._add(one, f"bitcast {x} to {one}"), element, [0] * self._lanes)

    def _binary(self, instruction: str, x: str, y: str) -> str:
        kind = self._vector("i1") if "cmp" in instruction else _kind(x)
        return self._add(kind, f"{instruction} {x}, {y[len(_kind(y)) + 1 :]}")

    def _select(self, mask: str, x: str, y: str) -> str:
        return self._add(_kind(x), f"select {mask}, {x}, {y}")

    def _cast(self, instruction: str, x: str, element: str) -> str:
        return self._add(self._vector(element), f"{instruction} {x} to {self._vector(element)}")

    def _call(self, kind: str, name: str, *arguments: str) -> str:
        self._declared[f"declare {kind} @{name}({', '.join(map(_kind, arguments))})"] = None
        return self._call_defined(kind, name, *arguments)

    def _call_defined(self, kind: str, name: str, *arguments: str) -> str:
        call = f"call {kind} @{name}({', '.join(arguments)})"
        if kind != "void":
            return self._add(kind, call)
        self._lines.append(call)
        return ""

    def _gather_or_scatter(self, kind: str, name: str, *arguments: str) -> str:
        self._uses[name] += 1
        if self._uses[name] <= MOST_INLINE:
            return self._call(kind, name, *arguments)
        # Constants such as the alignment stay in the copy, and the rest become its parameters.
        passed = {n: each for n, each in enumerate(arguments) if " %" in each}
        inner = [f"{_kind(x)} %x{n}" if n in passed else x for n, x in enumerate(arguments)]
        call = f"call {kind} @{name}({', '.join(inner)})"
        copy = self._copies.setdefault(call, f"copy{len(self._copies)}")
        head = f"define internal {kind} @{copy}({', '.join(inner[n] for n in passed)}) noinline #0"
        body = f"{call}\nret void" if kind == "void" else f"%y = {call}\nret {kind} %y"
        self._declared[f"{head} {{\n{body}\n}}"] = None
        return self._call_defined(kind, copy, *passed.values())

    def _word(self, number: int, element: str) -> str:
        address = self._add("ptr", f"getelementptr i64, ptr %words, i64 {number}")
        return self._add(element, f"load {element}, {address}")

    def _allocate(self, kind: str) -> str:
        self._allocations.append(f"%a{len(self._allocations)} = alloca {kind}, align 64")
        return f"ptr %a{len(self._allocations) - 1}"

    def _body(self, scope: Scope) -> None:
        for each in self._code.bodies[scope]:
            if each.op != "counter":
                given = [self._values[x] for x in each.arguments]
                self._values[each] = self._statement(each, given) or self._computed(each, given)

    def _statement(self, x: Scalar, given: list[str]) -> str:
        """It is empty for plain arithmetic."""
        kind = self._vector(element := _element(x.dtype))
        match x.op:
            case "constant":
                return self._constant(x.detail, x.dtype)
            case "thread":
                return self._numbers("i32", range(self._lanes))
            case "block":
                return self._constant(0, I4)
            case "literal":
                return self._splat(self._word(x.detail, element))
            case "parameter":
                return f"{kind} %x{x.detail}"
            case "buffer":
                return self._word(x.detail[0], "ptr")
            case "array":
                return self._allocate(f"[{x.detail[0]} x {_stored(x.dtype)}]")
            case "variable":
                self._lines.append(f"store {given[0]}, {(place := self._allocate(kind))}")
                return place
            case "read":
                return self._add(kind, f"load {kind}, {given[0]}")
            case "load":
                return self._widened(self._load(x, *given), x.arguments[0].dtype)
            case "shuffle":
                sources = self._patterns.of(x.arguments[1])
                assert sources
                return self._shuffled(given[0], element, sources.offsets)
            case "assign":
                self._lines.append(f"store {given[1]}, {given[0]}")
            case "store":
                self._store(x, *given)
            case "tiles" | "loop":
                self._loop(x)
        return "void" if x.is_effect else ""

    def _loop(self, loop: Scalar) -> None:
        """Every loop has at least one turn."""
        scope, counter, *count = loop.detail
        element, label = _element(counter.dtype), f"loop{loop.number}"
        first, end = (
            (f"{element} {n}" for n in (0, *count))
            if count
            else (self._word(n, element) for n in (0, 1))
        )
        place = self._allocate(element)
        self._lines += [f"store {first}, {place}", f"br label %{label}", f"{label}:"]
        now = self._add(element, f"load {element}, {place}")
        self._values[counter] = self._splat(now)
        self._body(scope)
        following = self._binary("add", now, f"{element} 1")
        goes_on = self._add("i1", f"icmp slt {following}, {end.partition(' ')[2]}")
        self._lines += [f"store {following}, {place}"]
        self._lines += [f"br {goes_on}, label %{label}, label %{label}.end", f"{label}.end:"]

    def _computed(self, x: Scalar, given: list[str]) -> str:
        dtype, op = x.arguments[-1].dtype, x.op
        is_float, element = dtype.kind == "f", _element(dtype)
        if op in _BINARY:
            return self._binary(_BINARY[op][not is_float], *given)
        if op == "select":
            return self._select(*given)
        if op == "logical_not":
            return self._binary("xor", given[0], self._constant(1, MASK))
        if op == "negative":
            return self._add(_kind(given[0]), f"fneg {given[0]}") if is_float else self._negated(x)
        if op == "abs" and not is_float:
            is_negative = self._binary("icmp slt", given[0], self._constant(0, dtype))
            return self._select(is_negative, self._negated(x), given[0])
        if op in ("maximum", "minimum"):
            test = ("fcmp o" if is_float else "icmp s") + ("gt" if op == "maximum" else "lt")
            wins = self._binary(test, *given)
            if is_float:
                wins = self._binary("or", wins, self._binary("fcmp uno", given[0], given[0]))
            return self._select(wins, *given)
        if op in ("absorbing_multiply", "saturating_multiply", "saturating_multiply_add"):
            zero = self._constant(0, dtype)
            has_zero = self._binary("or", *(self._binary("fcmp oeq", n, zero) for n in given[:2]))
            product = self._select(has_zero, zero, self._binary("fmul", *given[:2]))
            return self._binary("fadd", product, given[2]) if given[2:] else product
        if op == "convert":
            return self._converted(given[0], dtype, x.dtype)
        if op == "bitcast":
            return self._cast("bitcast", given[0], _element(x.dtype))
        if op == "round":
            return self._widened(self._narrowed(given[0], x.detail), x.detail)
        if op in DRAWS:
            return self._drawn(x, given)
        if op in LIBRARY:
            return self._by_lane(LIBRARY[op] + "f" * (dtype == F4), element, given)
        name = f"llvm.{_INTRINSICS[op]}.v{self._lanes}{_suffix(element)}"
        return self._call(_kind(given[0]), name, *given)

    def _negated(self, x: Scalar) -> str:
        return self._binary("sub", self._constant(0, x.dtype), self._values[x.arguments[0]])

    def _drawn(self, x: Scalar, given: list[str]) -> str:
        """Calls the function for that kind of draw, and defines it at its first use."""
        kind, name = self._vector(_element(x.dtype)), x.op
        self._uses[name] += 1
        if self._uses[name] == 1:
            code = Code(MOST_DRAW_STATEMENTS)
            parameters = [code.pure("parameter", (), I8, n) for n in range(len(given))]
            # Ordering drops statements that no effect needs, so the result is made an effect.
            code.effect(code.top, "result", [result := DRAWS[name](*parameters)])
            listed = ", ".join(f"{_kind(each)} %x{n}" for n, each in enumerate(given))
            function = _Source(ordered(code), self._lanes, self._declared)
            head = f"internal {kind} @{name}({listed}) noinline"
            self._declared[function.definition(head, result)] = None
        return self._call_defined(kind, name, *given)

    def _by_lane(self, name: str, element: str, given: list[str]) -> str:
        """One function for each serves all its uses, which keeps the code short."""
        kind, numbered = self._vector(element), range(len(given))
        lines = [
            f"define internal {kind} @{name}.lanes({', '.join(f'{kind} %x{n}' for n in numbered)})"
        ]
        lines.append("noinline #0 {")
        for lane in range(self._lanes):
            lines += [f"%x{n}.{lane} = extractelement {kind} %x{n}, i32 {lane}" for n in numbered]
            own = ", ".join(f"{element} %x{n}.{lane}" for n in numbered)
            before = f"%all{lane - 1}" if lane else "poison"
            lines.append(f"%y{lane} = call {element} @{name}({own})")
            lines.append(
                f"%all{lane} = insertelement {kind} {before}, {element} %y{lane}, i32 {lane}"
            )
        lines += [f"ret {kind} %all{self._lanes - 1}", "}"]
        lines.append(f"declare {element} @{name}({', '.join([element] * len(given))})")
        self._declared["\n".join(lines)] = None
        return self._call_defined(kind, f"{name}.lanes", *given)

    def _converted(self, x: str, old: DType, new: DType) -> str:
        is_wider, element = new.itemsize > old.itemsize, _element(new)
        if old.kind == new.kind == "f":
            return self._cast("fpext" if is_wider else "fptrunc", x, element)
        if new.kind == "f":
            return self._cast("uitofp" if old == MASK else "sitofp", x, element)
        if old.kind == "f":
            # A float that is out of range gives any integer, which must still be just one.
            return self._add(self._vector(element), f"freeze {self._cast('fptosi', x, element)}")
        return self._cast(
            "trunc" if not is_wider else "sext" if old.kind == "i" else "zext", x, element
        )

    def _widened(self, x: str, dtype: DType) -> str:
        """From a tensor's element to what a thread holds."""
        if dtype == MASK:
            return self._binary("icmp ne", x, self._constant(0, np.dtype("i1")))
        if dtype == BFLOAT16:
            bits = self._binary("shl", self._cast("zext", x, "i32"), self._constant(16, I4))
            return self._cast("bitcast", bits, "float")
        return x if dtype in (F4, F8, I8) else self._converted(x, dtype, machine_type(dtype))

    def _narrowed(self, x: str, dtype: DType) -> str:
        if dtype == MASK:
            return self._cast("zext", x, "i8")
        if dtype != BFLOAT16:
            return x if dtype in (F4, F8, I8) else self._converted(x, machine_type(dtype), dtype)
        bits = self._cast("bitcast", x, "i32")
        one, half, sixteen, nan = (self._constant(n, I4) for n in (1, 0x7FFF, 16, 0x7FC0))
        odd = self._binary("and", self._binary("lshr", bits, sixteen), one)
        rounded = self._binary("add", self._binary("add", bits, half), odd)
        top = self._select(
            self._binary("fcmp uno", x, x), nan, self._binary("lshr", rounded, sixteen)
        )
        return self._cast("trunc", top, "i16")

    def _address(self, access: Scalar, memory: str, base: str, more: int = 0) -> str:
        """That of the first lane's element, and so many `more`."""
        element, index = _stored(access.arguments[0].dtype), _element(access.arguments[1].dtype)
        first = self._add(index, f"extractelement {base}, i32 0")
        start = self._add("ptr", f"getelementptr {element}, {memory}, {first}")
        return self._add("ptr", f"getelementptr {element}, {start}, i64 {access.detail[0] + more}")

    def _addresses(self, access: Scalar, memory: str, base: str) -> str:
        element = _stored(access.arguments[0].dtype)
        if (offsets := self._offsets(access)) is not None and max(map(abs, offsets)) < 2**28:
            memory, base = self._address(access, memory, base), self._numbers("i32", offsets)
        else:
            memory = self._add("ptr", f"getelementptr {element}, {memory}, i64 {access.detail[0]}")
        return self._add(self._vector("ptr"), f"getelementptr {element}, {memory}, {base}")

    def _offsets(self, access: Scalar) -> list[int] | None:
        found = self._patterns.of(access.arguments[1])
        return found and (found.offsets - found.offsets[0]).tolist()

    def _load(self, x: Scalar, memory: str, base: str) -> str:
        element, offsets = _stored(x.arguments[0].dtype), self._offsets(x)

        def piece(own: Sequence[int]) -> str:
            kind = self._vector(element, max(own) - min(own) + 1)
            whole = self._add(
                kind, f"load {kind}, {self._address(x, memory, base, min(own))}, align 1"
            )
            return self._shuffled(whole, element, [n - min(own) for n in own])

        if offsets is not None and (size := piece_size(offsets)):
            pieces = [piece(offsets[at : at + size]) for at in range(0, self._lanes, size)]
            while len(pieces) > 1:
                order, kind = (
                    self._numbers("i32", range(size := 2 * size)),
                    self._vector(element, size),
                )
                pairs = zip(pieces[::2], pieces[1::2], strict=True)
                pieces = [self._add(kind, f"shufflevector {a}, {b}, {order}") for a, b in pairs]
            return pieces[0]
        kind, name = self._vector(element), f"v{self._lanes}{_suffix(element)}.v{self._lanes}p0"
        given = self._addresses(x, memory, base), "i32 1", self._constant(1, MASK), f"{kind} poison"
        return self._gather_or_scatter(kind, f"llvm.masked.gather.{name}", *given)

    def _store(self, x: Scalar, memory: str, base: str, value: str, when: str) -> None:
        dtype, lanes = x.arguments[0].dtype, self._lanes
        value, name = self._narrowed(value, dtype), f"v{lanes}{_suffix(_stored(dtype))}"
        if self._offsets(x) == list(range(lanes)):
            place = self._address(x, memory, base)
            self._call("void", f"llvm.masked.store.{name}.p0", value, place, "i32 1", when)
        else:
            given = value, self._addresses(x, memory, base), "i32 1", when
            self._gather_or_scatter("void", f"llvm.masked.scatter.{name}.v{lanes}p0", *given)


def piece_size(offsets: Sequence[int]) -> int:
    """So many lanes at a time have elements close enough to load together, or 0 if too few."""
    size = len(offsets)
    while size >= min(LEAST_PIECE, len(offsets)):
        pieces = [offsets[at : at + size] for at in range(0, len(offsets), size)]
        if all(max(each) - min(each) < MOST_STRIDE * size for each in pieces):
            return size
        size //= 2
    return 0


def _kind(operand: str) -> str:
    return operand[: operand.index(">") + 1] if operand[0] == "<" else operand.partition(" ")[0]
