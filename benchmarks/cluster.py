"""What a cluster costs beside a single server. Run it under tests/cluster/isolated."""

import os
from importlib.metadata import version

import numpy as np

from benchmarks.report import ms_text, options_parser, table, write_page
from benchmarks.wire import SIZES, checked_caller, durations
from benchmarks.wire_peers import OURS
from clusters import running_cluster
from servers import running_server

WAYS = {
    "`gradserve serve`": lambda: running_server("--device=cpu"),
    "`gradserve cluster`": lambda: running_cluster("--device=cpu"),
    "`gradserve cluster --ingress proxy`": lambda: running_cluster(
        "--device=cpu", "--ingress=proxy"
    ),
}


def main():
    options, sizes, rows = options_parser(__doc__).parse_args(), list(SIZES)[:3], []
    for name, start in WAYS.items():
        with start() as server:
            calls = (checked_caller(OURS, server.url, SIZES[size]) for size in sizes)
            medians = [np.median(durations(call, 2, 7)) for call in calls]
        rows.append([name, *map(ms_text, medians)])
    write_page(
        options.out / "cluster.md",
        "# A cluster beside a single server",
        f"Written by `tests/cluster/isolated python -m benchmarks.cluster` on {os.cpu_count()} "
        f"cores with Ray {version('ray')}. Each is one CPU replica on loopback, and the times are "
        "milliseconds for [a round trip](../performance.md#the-wire), by the size of one tensor.",
        table(["", *sizes], rows),
    )


if __name__ == "__main__":
    main()
