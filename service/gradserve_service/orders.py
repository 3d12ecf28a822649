"""What each kind of request asks for, checked, in the one form that the pipeline carries out."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, TypeAlias

from msgspec import Raw

from gradserve_compiler.planner import BLOCK_BYTES, TENSORS_PER_STEP, Planner, arranged
from gradserve_core.checks import check_flag, wrong
from gradserve_core.dtypes import TensorType
from gradserve_kernels.runtime.job import Array, Culprit, Job, Op, total_bytes
from gradserve_service.codec.decoding import RequestDecoder, located
from gradserve_service.codec.encodings import Encoding
from gradserve_service.codec.fields import FieldReader
from gradserve_service.service import Service
from gradserve_service.store.tensors import Lease

# The least that Python takes to start a kernel, and to read one number of a list.
SECONDS_PER_KERNEL, SECONDS_PER_NUMBER = 2e-6, 2e-8


class Order(NamedTuple):
    """`run` fills the outputs, and returns the seconds of its phases.

    The outputs named in `kept` are resident, and the others are on the host.
    """

    run: Callable[[Mapping[str, Array]], dict[str, float]]
    outputs: Mapping[str, TensorType]
    kept: Collection[str]
    device_bytes: int
    # What it takes to read the tensors that came as numbers, and so are no views of the body.
    decoded_bytes: int
    # A lower estimate of its time.
    least_seconds: float
    arrange: Callable[[dict[str, Any]], object]
    # Equal for orders that take equally long. None if it may allocate, which can take any time.
    kind: int | None = None
    heaviest_step: Culprit | None = None


class Received(NamedTuple):
    """A request's body. Unless it `may_plan`, a new graph in it raises NotPlannedError."""

    body: memoryview
    encoding: Encoding
    lease: Lease
    may_plan: bool


Check: TypeAlias = Callable[[Received], Order]


class Orders:
    """Each method checks one kind of request."""

    def __init__(self, service: Service) -> None:
        self._device, self._settings = service.device, service.settings
        block_bytes = min(BLOCK_BYTES, self._settings.max_device_bytes // 4)
        planner = Planner(self._settings.max_steps, block_bytes)
        self._planners = {True: planner, False: planner.without_planning()}
        self._graph_decoder = RequestDecoder("a graph", planner.graph)
        self._run_decoder = RequestDecoder("a run", planner.run)

    def gradient(self, op: Op) -> Check:
        decoder = RequestDecoder(op.name, op.check)

        def order(received: Received) -> Order:
            reader = self._reader(received)
            options, tensors = decoder.decode(received.body, reader)
            keep = check_flag("keep", options.pop("keep", False))
            job = op.check(**options, **reader.tensors(tensors))
            return self._of_job(job, job.outputs if keep else (), reader, dict)

        return order

    def graph(self, received: Received) -> Order:
        reader = self._reader(received)
        options, tensors = self._graph_decoder.decode(received.body, reader)
        inputs = self._inputs(reader, tensors["inputs"])
        if "out_grad" in tensors:
            options |= reader.tensors({"out_grad": tensors["out_grad"]})
        keep = check_flag("keep", options.pop("keep", False))
        job = self._planners[received.may_plan].graph(inputs, **options)
        return self._of_job(job, job.outputs if keep else (), reader, arranged)

    def run(self, received: Received) -> Order:
        reader = self._reader(received)
        options, tensors = self._run_decoder.decode(received.body, reader)
        inputs, keep = self._inputs(reader, tensors["inputs"]), options.pop("keep", False)
        job = self._planners[received.may_plan].run(inputs, **options)
        return self._of_job(job, _kept(keep, job), reader, _arranged_outputs)

    def _inputs(self, reader: FieldReader, raw: Raw) -> dict[str, Array]:
        given = reader.entries("inputs", raw, TENSORS_PER_STEP * self._settings.max_steps)
        arrays = reader.tensors({f"inputs.{name}": each for name, each in given.items()})
        return dict(zip(given, (arrays[f"inputs.{name}"] for name in given), strict=True))

    def put(self, received: Received) -> Order:
        reader = self._reader(received)
        raw = located(received.body, received.encoding, Raw, "tensor")
        return self._copy(reader.tensors({"tensor": raw})["tensor"], True, reader)

    def get(self, ref: str, received: Received) -> Order:
        return self._copy(received.lease.use(ref), False, self._reader(received))

    def _reader(self, received: Received) -> FieldReader:
        body, encoding, lease, _ = received
        return FieldReader(body, encoding, self._settings.max_json_bytes, lease.use)

    def _of_job(
        self, job: Job, kept: Collection[str], reader: FieldReader, arrange: Callable[[Any], object]
    ) -> Order:
        def run(outputs: Mapping[str, Array]) -> dict[str, float]:
            read = job._replace(inputs=reader.with_lists_read(job.inputs))
            return self._device.run_from_host(read, outputs)

        uploads = [a for a in job.inputs.values() if id(a) not in reader.residents]
        size = self._device.peak_memory(job, uploads, bool(kept))
        moved = total_bytes([*uploads, *(a for name, a in job.outputs.items() if name not in kept)])
        seconds = (
            self._least_seconds(job.work, moved, reader) + job.kernel_runs * SECONDS_PER_KERNEL
        )
        order = Order(run, job.outputs, kept, size, reader.decoded_bytes, seconds, arrange)
        is_timed = not (kept or reader.unread_numbers)
        kind = hash((job.family, job.spec, size, *job.outputs.values())) if is_timed else None
        return order._replace(kind=kind, heaviest_step=job.heaviest_step)

    def _copy(self, source: Array, keep: bool, reader: FieldReader) -> Order:
        def run(outputs: Mapping[str, Array]) -> dict[str, float]:
            read = reader.with_lists_read({"tensor": source})
            seconds = self._device.copy(read["tensor"], outputs["tensor"])
            return {"upload" if keep else "download": seconds}

        outputs = {"tensor": TensorType(source.shape, source.dtype)}
        size, seconds = source.nbytes * keep, self._least_seconds(0, source.nbytes, reader)
        kept = ["tensor"] * keep
        return Order(run, outputs, kept, size, reader.decoded_bytes, seconds, lambda a: a["tensor"])

    def _least_seconds(self, work: int, moved: int, reader: FieldReader) -> float:
        return self._device.least_seconds(work, moved) + reader.unread_numbers * SECONDS_PER_NUMBER


def _kept(keep: object, job: Job) -> Collection[str]:
    """A run's `keep` is a flag, or a list of the keys of some of its outputs."""
    if isinstance(keep, bool):
        return job.outputs if keep else ()
    if not isinstance(keep, list) or any(
        not isinstance(key, str) or f"outputs.{key}" not in job.outputs for key in keep
    ):
        raise wrong("keep", "true, false, or a list of some of the outputs", keep)
    return {f"outputs.{key}" for key in keep}


def _arranged_outputs(outputs: Mapping[str, Any]) -> object:
    return {"outputs": {name.removeprefix("outputs."): each for name, each in outputs.items()}}
