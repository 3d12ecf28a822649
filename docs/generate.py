"""Rewrites the table of functions.md and of steps.md from the code. `make generate` runs it."""

import inspect
import json
import re
from collections import defaultdict
from pathlib import Path

from gradserve import functions
from gradserve.tracing.signatures import title_of
from gradserve.tracing.values import RULES
from gradserve_compiler.reading.signatures import STEPS

TABLE = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.S)
# The first of these that a function's full name fits is its row, and the group is what is listed.
ROWS = {
    "`numpy`": r"np\.(\w+)",
    "`numpy.linalg`": r"np\.linalg\.(\w+)",
    "`numpy.random`, and a `Generator`": r"np\.random\.(?:Generator\.)?(\w+)",
    "`outer` of a ufunc": r"np\.(\w+)\.outer",
    "`numpy.polynomial`": r"np\.polynomial\.(.+)",
    "elsewhere in `numpy`": r"np\.(.+)",
    "`scipy.special`": r"scipy\.special\.(\w+)",
    "`scipy.linalg`": r"scipy\.linalg\.(\w+)",
    "`scipy.signal`": r"scipy\.signal\.(\w+)",
    "`scipy.integrate`": r"scipy\.integrate\.(\w+)",
    "`scipy.spatial`": r"scipy\.spatial\.(.+)",
    "`scipy.stats`": r"scipy\.stats\.(\w+)",
}


def title(key):
    """The full name of a rule's function. An operator's rule has a name with no dot."""
    if isinstance(key, tuple):
        return f"{title(key[0])}.{key[1]}"
    return key if isinstance(key, str) else title_of(key)


def listed(names):
    return " ".join(f"`{name}`" for name in sorted(names))


def table(columns, rows):
    return "".join(f"| {' | '.join(row)} |\n" for row in [columns, ["---"] * len(columns), *rows])


def table_of_functions():
    titles, rows = sorted(each for each in map(title, RULES) if "." in each), defaultdict(set)
    for each in titles:
        for row, pattern in ROWS.items():
            if found := re.fullmatch(pattern, each):
                rows[row].add(found[1])
                break
    methods, alike = defaultdict(list), defaultdict(list)
    for each in (each for each in titles if re.match(r"scipy\.stats\.\w+\.", each)):
        *_, distribution, method = each.split(".")
        methods[distribution].append(method)
    for distribution, names in methods.items():
        alike[listed(names)].append(distribution)
    lines = [[row, listed(rows[row])] for row in ROWS]
    lines += [["`scipy.stats`", f"{listed(of)}, with {names}"] for names, of in alike.items()]
    return table(
        ["in", "functions"], [*lines, ["`gradserve.functions`", listed(functions.__all__)]]
    )


def table_of_steps():
    alike = defaultdict(list)
    for op, step in sorted(STEPS.items()):
        signature = inspect.signature(step)
        arguments = [
            f"`{name}`" + ("" if each.default is each.empty else f"={json.dumps(each.default)}")
            for name, each in signature.parameters.items()
        ]
        further = [f"`.{name}`" for name in getattr(signature.return_annotation, "_fields", ())[1:]]
        summary = (inspect.getdoc(step) or "").partition("\n")[0]
        alike[", ".join(arguments), ", ".join(further), summary].append(op)
    rows = [[listed(ops), *described] for described, ops in alike.items()]
    return table(["steps", "arguments", "further results", "notes"], rows)


def pages():
    """The text that each page should have, by its path."""
    tables = {"functions.md": table_of_functions(), "steps.md": table_of_steps()}
    paths = {Path(__file__).with_name(name): text for name, text in tables.items()}
    return {path: TABLE.sub(lambda _, t=text: t, path.read_text()) for path, text in paths.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text)
