"""What each kind of request asks for, checked, in the one form that the pipeline carries out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from msgspec import Raw

from gradserve_core.checks import check_flag
from gradserve_core.dtypes import TensorType
from gradserve_core.errors import TooLargeError
from gradserve_kernels.graph import arranged, graph
from gradserve_kernels.runtime.job import Array, Culprit, Job, Op, total_bytes
from gradserve_service.codec.decoding import RequestDecoder, located
from gradserve_service.codec.encodings import Encoding
from gradserve_service.codec.fields import FieldReader
from gradserve_service.service import Service
from gradserve_service.store.tensors import Lease

# A step has three operands at most.
INPUTS_PER_STEP = 3
# The least that Python takes to start a kernel, and to read one number of a list.
SECONDS_PER_KERNEL, SECONDS_PER_NUMBER = 2e-6, 2e-8


class Order(NamedTuple):
    """`run` fills the outputs: resident ones with `keep`, else on the host. It returns phases."""

    run: Callable[[Mapping[str, Array]], dict[str, float]]
    outputs: Mapping[str, TensorType]
    keep: bool
    device_bytes: int
    # What it takes to read the tensors that came as numbers, and so are no views of the body.
    decoded_bytes: int
    # A lower estimate of its time.
    least_seconds: float
    arrange: Callable[[dict[str, Any]], object]
    # Equal for orders that take equally long. None if it may allocate, which can take any time.
    kind: int | None = None
    heaviest_step: Culprit | None = None


Check: TypeAlias = Callable[[memoryview, Encoding, Lease], Order]


class Orders:
    """Each method takes a request's body, its encoding and its lease on resident tensors."""

    def __init__(self, service: Service) -> None:
        self._device, self._settings = service.device, service.settings
        self._graph_decoder = RequestDecoder("a graph", graph)

    def gradient(self, op: Op) -> Check:
        decoder = RequestDecoder(op.name, op.check)

        def order(body: memoryview, encoding: Encoding, lease: Lease) -> Order:
            reader = self._reader(body, encoding, lease)
            options, tensors = decoder.decode(body, reader)
            keep = check_flag("keep", options.pop("keep", False))
            job = op.check(**options, **reader.tensors(tensors))
            return self._of_job(job, keep, reader, dict)

        return order

    def graph(self, body: memoryview, encoding: Encoding, lease: Lease) -> Order:
        reader, most = self._reader(body, encoding, lease), self._settings.max_steps
        options, tensors = self._graph_decoder.decode(body, reader)
        given = reader.entries("inputs", tensors["inputs"], INPUTS_PER_STEP * most)
        if isinstance(steps := options["steps"], Sequence | Mapping) and len(steps) > most:
            raise TooLargeError(f"there are {len(steps):,} steps; the most is {most:,}", "steps")
        arrays = reader.tensors({f"inputs.{name}": raw for name, raw in given.items()})
        inputs = {name: arrays[f"inputs.{name}"] for name in given}
        if "out_grad" in tensors:
            options |= reader.tensors({"out_grad": tensors["out_grad"]})
        keep = check_flag("keep", options.pop("keep", False))
        return self._of_job(graph(inputs, **options), keep, reader, arranged)

    def put(self, body: memoryview, encoding: Encoding, lease: Lease) -> Order:
        reader = self._reader(body, encoding, lease)
        tensors = reader.tensors({"tensor": located(body, encoding, Raw, "tensor")})
        return self._copy(tensors["tensor"], True, reader)

    def get(self, ref: str, body: memoryview, encoding: Encoding, lease: Lease) -> Order:
        return self._copy(lease.use(ref), False, self._reader(body, encoding, lease))

    def _reader(self, body: memoryview, encoding: Encoding, lease: Lease) -> FieldReader:
        return FieldReader(body, encoding, self._settings.max_json_bytes, lease.use)

    def _of_job(
        self, job: Job, keep: bool, reader: FieldReader, arrange: Callable[[Any], object]
    ) -> Order:
        def run(outputs: Mapping[str, Array]) -> dict[str, float]:
            read = job._replace(inputs=reader.with_lists_read(job.inputs))
            return self._device.run_from_host(read, outputs)

        uploads = [a for a in job.inputs.values() if id(a) not in reader.residents]
        size = self._device.peak_memory(job, uploads, keep)
        moved = total_bytes(uploads if keep else [*uploads, *job.outputs.values()])
        seconds = (
            self._least_seconds(job.work, moved, reader) + job.kernel_runs * SECONDS_PER_KERNEL
        )
        order = Order(run, job.outputs, keep, size, reader.decoded_bytes, seconds, arrange)
        is_timed = not (keep or reader.unread_numbers)
        kind = hash((job.family, job.spec, size, *job.outputs.values())) if is_timed else None
        return order._replace(kind=kind, heaviest_step=job.heaviest_step)

    def _copy(self, source: Array, keep: bool, reader: FieldReader) -> Order:
        def run(outputs: Mapping[str, Array]) -> dict[str, float]:
            read = reader.with_lists_read({"tensor": source})
            seconds = self._device.copy(read["tensor"], outputs["tensor"])
            return {"upload" if keep else "download": seconds}

        outputs = {"tensor": TensorType(source.shape, source.dtype)}
        size, seconds = source.nbytes * keep, self._least_seconds(0, source.nbytes, reader)
        return Order(run, outputs, keep, size, reader.decoded_bytes, seconds, lambda a: a["tensor"])

    def _least_seconds(self, work: int, moved: int, reader: FieldReader) -> float:
        return self._device.least_seconds(work, moved) + reader.unread_numbers * SECONDS_PER_NUMBER
