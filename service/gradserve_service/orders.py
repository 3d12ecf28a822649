"""What each kind of request asks for, checked, in the one form that the pipeline carries out."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from msgspec import Raw

from gradserve_core.errors import TooLargeError
from gradserve_kernels.checks import check_flag
from gradserve_kernels.graph import arranged, graph
from gradserve_kernels.job import Array, Job, Op, Outline, total_bytes
from gradserve_service.decoding import RequestDecoder, located
from gradserve_service.encodings import Encoding
from gradserve_service.fields import FieldReader
from gradserve_service.service import Service

# A step has three operands at most.
INPUTS_PER_STEP = 3


class Order(NamedTuple):
    """`run` fills the outputs: resident ones with `keep`, else on the host. It returns phases."""

    run: Callable[[Mapping[str, Array]], dict[str, float]]
    outputs: Mapping[str, Outline]
    keep: bool
    device_bytes: int
    # Tensors that came as numbers, and so are no views of the body.
    decoded_bytes: int = 0
    # Equal for orders that take equally long. None if it may allocate, which can take any time.
    kind: int | None = None
    arrange: Callable[[dict[str, Any]], object] = dict


class Orders:
    """Each method takes a request's body, its encoding and its key."""

    def __init__(self, service: Service) -> None:
        self._service, self._settings = service, service.settings
        self._graph_decoder = RequestDecoder("a graph", graph)

    def gradient(self, op: Op) -> Callable[[memoryview, Encoding, int], Order]:
        decoder = RequestDecoder(op.name, op.check)

        def order(body: memoryview, encoding: Encoding, key: int) -> Order:
            reader = self._reader(body, encoding, key)
            options, tensors = decoder.decode(body, reader)
            keep = check_flag("keep", options.pop("keep", False))
            job = op.check(**options, **reader.tensors(tensors))
            return self._of_job(job, keep, reader)

        return order

    def graph(self, body: memoryview, encoding: Encoding, key: int) -> Order:
        reader, most = self._reader(body, encoding, key), self._settings.max_steps
        options, tensors = self._graph_decoder.decode(body, reader)
        given = reader.entries("inputs", tensors["inputs"])
        for field, items, limit in [
            ("steps", options["steps"], most),
            ("inputs", given, INPUTS_PER_STEP * most),
        ]:
            if isinstance(items, Sequence | Mapping) and len(items) > limit:
                raise TooLargeError(
                    f"there are {len(items):,} {field}; the most is {limit:,}", field
                )
        arrays = reader.tensors({f"inputs.{name}": raw for name, raw in given.items()})
        inputs = {name: arrays[f"inputs.{name}"] for name in given}
        if "out_grad" in tensors:
            options |= reader.tensors({"out_grad": tensors["out_grad"]})
        keep = check_flag("keep", options.pop("keep", False))
        return self._of_job(graph(inputs, **options), keep, reader, arrange=arranged)

    def put(self, body: memoryview, encoding: Encoding, key: int) -> Order:
        reader = self._reader(body, encoding, key)
        (tensor,) = reader.tensors({"tensor": located(body, encoding, Raw, "tensor")}).values()
        order = self._copy(tensor, keep=True)
        return order._replace(device_bytes=tensor.nbytes, decoded_bytes=reader.decoded_bytes)

    def get(self, ref: str, body: memoryview, encoding: Encoding, key: int) -> Order:
        return self._copy(self._service.store.use(key, ref), keep=False)

    def _reader(self, body: memoryview, encoding: Encoding, key: int) -> FieldReader:
        find = partial(self._service.store.use, key)
        return FieldReader(body, encoding, self._settings.max_json_bytes, find)

    def _of_job(self, job: Job, keep: bool, reader: FieldReader, **more: Any) -> Order:
        uploads = [a for a in job.inputs.values() if id(a) not in reader.residents]
        size = total_bytes([*uploads, *job.outputs.values()]) + job.scratch_bytes
        kind = None if keep else hash((job.family, job.spec, size, *job.outputs.values()))
        run = partial(self._service.device.run_from_host, job)
        return Order(run, job.outputs, keep, size, reader.decoded_bytes, kind, **more)

    def _copy(self, source: Array, keep: bool) -> Order:
        def run(outputs: Mapping[str, Array]) -> dict[str, float]:
            seconds = self._service.device.copy(source, outputs["tensor"])
            return {"upload" if keep else "download": seconds}

        outputs = {"tensor": Outline(source.shape, source.dtype)}
        return Order(run, outputs, keep, 0, arrange=lambda outputs: outputs["tensor"])
