"""Whole jobs: ordinary functions of a few parameters and much resident data, in float32.

    job = JOBS["book"](16)
    small, sent, large = job.draw()
    client.jit(job.program, **job.options)(small, sent, [client.put(each) for each in large])

A loss takes a library first, so that the peers can run the same text. Where a peer has a better
form than that, its module holds the form.
"""

from benchmarks.jobs_tuned import (
    asian,
    book,
    euler,
    heston,
    life_table,
    logistic,
    mixture,
    packed_rays,
    perceptron,
    recurrence,
    render,
    survival,
    survival_hvp,
    training,
)
from benchmarks.jobs_untuned import force_field, loudspeaker, orbit, registration, sea_heat

# Each group has a table and a geometric mean of its own. An empty group is left out.
GROUPS = {
    "Sums over rows": [book, render, asian, logistic, survival, mixture, perceptron, euler],
    "Other kinds of work": [life_table, heston, recurrence, packed_rays, survival_hvp, training],
    "Untuned jobs": [orbit, sea_heat, force_field, loudspeaker, registration],
}
JOBS = {job.__name__: job for group in GROUPS.values() for job in group}
