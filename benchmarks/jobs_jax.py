"""The jobs in jitted JAX.

A form takes the job and the resident arrays. It gives the loss and the arrays that the loss wants,
which may include some that it has worked out in advance.
"""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from benchmarks import jobs_tuned as tuned
from benchmarks.job_measures import flat
from benchmarks.jobs_base import HVP, TRAINING, Library, descended

XP = Library(jnp, logsumexp=jax.nn.logsumexp, softmax=jax.nn.softmax, softplus=jax.nn.softplus)

jax.config.update("jax_default_matmul_precision", "highest")


def as_written(job, large):
    return partial(job.loss, XP), large


def scan_of_days(recomputes, job, large):
    def loss(spot, parameters, seed):
        variance, *model = parameters

        def day(state, key):
            return tuned.heston_day(XP, model, *state, *jax.random.normal(key, (2, job.rows))), None

        start = jnp.full(job.rows, spot), jnp.full(job.rows, variance)
        keys = jax.random.split(jax.random.key(seed), tuned.HESTON_DAYS)
        body = jax.checkpoint(day, prevent_cse=False) if recomputes else day
        return tuned.heston_payoff(XP, lax.scan(body, start, keys)[0][0])

    return loss, large


def _joined(earlier, later):
    return earlier[0] * later[0], earlier[1] * later[0] + later[1]


@jax.custom_vjp
def _in_parallel(a, b):
    return lax.associative_scan(_joined, (a, b), axis=1)[1]


def _forward(a, b):
    h = _in_parallel(a, b)
    return h, (a, h)


def _backward(saved, out_grad):
    """The gradient is the same recurrence backwards, which is cheaper than the automatic one."""
    a, h = saved
    following = jnp.pad(a[:, 1:], [(0, 0), (0, 1), (0, 0)])
    b_grad = lax.associative_scan(_joined, (following, out_grad), reverse=True, axis=1)[1]
    return b_grad * jnp.pad(h[:, :-1], [(0, 0), (1, 0), (0, 0)]), b_grad


_in_parallel.defvjp(_forward, _backward)


def _in_order(a, b):
    def turn(h, row):
        h = row[0] * h + row[1]
        return h, h

    rows = a.swapaxes(0, 1), b.swapaxes(0, 1)
    return lax.scan(turn, jnp.zeros_like(b[:, 0]), rows, unroll=8)[1].swapaxes(0, 1)


def recurrence_by(solve, job, large):
    return partial(tuned.recurrence_loss, XP, solve), large


def segmented_scan(job, large):
    def loss(gain, tint, density, rgb, photo, starts, ray):
        def joined(earlier, later):
            return earlier[0] | later[0], jnp.where(later[0], later[1], earlier[1] + later[1])

        def sum_before(x):
            return lax.associative_scan(joined, (starts, x))[1] - x

        def sum_by_ray(x):
            return jax.ops.segment_sum(x, ray, len(photo), indices_are_sorted=True)

        return tuned.packed_rays_loss(XP, sum_before, sum_by_ray, gain, tint, density, rgb, photo)

    *floats, starts, _ = large
    return loss, [*floats, starts, np.cumsum(starts, dtype=np.int32) - 1]


FORMS = {
    "heston": {
        "scan": partial(scan_of_days, False),
        "scan with checkpoint": partial(scan_of_days, True),
    },
    "recurrence": {
        "associative_scan": partial(recurrence_by, _in_parallel),
        "scan": partial(recurrence_by, _in_order),
    },
    "packed_rays": {"associative_scan": segmented_scan},
}


def forms(name):
    return FORMS.get(name, {"as written": as_written})


def prepare(job, arrays, form):
    """Compiles, and gives a function that returns a first call's flat results and a later call.

    Nothing is put on the device until then, since JAX never gives its memory back.
    """
    loss, large = form(job, [np.asarray(each) for each in arrays.large])
    is_training = job.kind == TRAINING

    def program(small, sent, large):
        if job.kind == HVP:
            slopes = jax.grad(lambda small: loss(*small, *large))
            return _packed(jax.jvp(slopes, (small,), (sent,))[1])
        value, slopes = jax.value_and_grad(lambda small: loss(*small, *sent, *large))(small)
        return (descended(small, slopes), value) if is_training else _packed([value, *slopes])

    given = arrays.small, arrays.sent, large
    types = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), given)
    compiled = jax.jit(program, donate_argnums=(0,) * is_training).lower(*types).compile()

    def start():
        resident = [jnp.array(each) for each in large]
        small = [jnp.array(each) for each in arrays.small] if is_training else arrays.small

        def call():
            return np.asarray(compiled(small, arrays.sent, resident))

        def step():
            small[:], value = compiled(small, arrays.sent, resident)
            return float(value)

        if not is_training:
            return flat([call()]), call
        value = step()
        return flat([*map(np.array, small), value]), step

    return start


def _packed(results):
    """One copy to the host for all results costs less than one for each."""
    return jnp.concatenate([each.ravel() for each in results])
