"""Writes results as Markdown tables and plots."""

import argparse
import os
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np


def options_parser(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--out", type=Path, default=Path("docs/results"), help="the output folder")
    return parser


def ms_text(ms):
    return f"{ms:,.2f}" if ms < 50 else f"{ms:,.0f}"


def short_text(number):
    """About three digits, for figures that span several powers of ten."""
    places = 3 if number < 1 else 2 if number < 10 else 1 if number < 100 else 0
    return f"{number:,.{places}f}"


def server_hardware(info):
    """`info` is the reply of a server on this machine."""
    gpu = f" and {info['device_detail']}" if info["device"].startswith("cuda") else ""
    return f"{os.cpu_count()} cores{gpu}"


def table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def write_page(path, *paragraphs):
    text = "\n\n".join(paragraphs) + "\n"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    print(text)


def plot_bars(path, title, label, rows, scale="linear"):
    """`rows` maps a row's name to its bars, each a name and a length."""
    series = list(dict.fromkeys(name for bars in rows.values() for name in bars))
    height = 0.8 / len(series)
    figure, axes = plt.subplots(figsize=(8, 1.8 + 0.42 * len(rows)), layout="constrained")
    for number, name in enumerate(series):
        lengths = [bars.get(name, np.nan) for bars in rows.values()]
        axes.barh(np.arange(len(rows)) + number * height, lengths, height, label=name)
    axes.set_yticks(np.arange(len(rows)) + 0.4 - height / 2, list(rows))
    axes.set_ylim(len(rows), -0.4)
    axes.set_xscale(scale)
    axes.set_xlabel(label)
    axes.set_title(title, fontsize=9)
    axes.grid(axis="x", alpha=0.3)
    figure.legend(loc="outside lower center", ncols=len(series))
    figure.savefig(path, dpi=90)
