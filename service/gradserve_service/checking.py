"""Checks each kind of request, and turns it into the one form that the pipeline executes."""

from collections.abc import Awaitable, Callable, Collection, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

from msgspec import Raw

from gradserve_compiler.planner import BLOCK_BYTES, TENSORS_PER_STEP, Planner, arranged
from gradserve_compiler.plans import UNROLLED
from gradserve_core.checks import check_flag, wrong
from gradserve_core.dtypes import TensorType
from gradserve_core.errors import TooLargeError
from gradserve_kernels.runtime.job import Array, Culprit, Job, Op, total_bytes
from gradserve_service.codec.decoding import RequestDecoder, decode_shallow
from gradserve_service.codec.encodings import Encoding
from gradserve_service.codec.fields import FieldReader
from gradserve_service.codec.plain_calls import read_plain_inputs
from gradserve_service.leases import Lease
from gradserve_service.service import Service

# These are the least times that Python takes to start a kernel and to read one number of a list.
SECONDS_PER_KERNEL, SECONDS_PER_NUMBER = 2e-6, 2e-8
# Allocating more than this for resident tensors can take any time.
QUICKLY_KEPT_BYTES = 16 * 2**20


class CheckedRequest(NamedTuple):
    """A request that has passed its checks, with what is needed to admit and execute it.

    `run` fills the outputs and returns the seconds that each of its phases took. The outputs named
    in `kept` stay on the device as resident tensors, and the others go to the host.
    """

    run: Callable[[Mapping[str, Array]], dict[str, float]]
    outputs: Mapping[str, TensorType]
    kept: Collection[str]
    device_bytes: int
    # This is the host memory for tensors sent as numbers, which cannot be views of the body.
    decoded_bytes: int
    # This is a lower estimate of the time that `run` takes.
    least_seconds: float
    # This puts the named outputs into the layout of the route's reply.
    arrange: Callable[[dict[str, Any]], object]
    # Requests with equal timing keys take equally long. The key is None if the request may
    # allocate much, which can take any time.
    timing_key: int | None = None
    heaviest_step: Culprit | None = None
    # These refs are freed once the request has succeeded.
    donated: Sequence[str] = ()
    # If this is set, it takes the kept outputs in place of the store, and gives the reply.
    hold: Callable[[Mapping[str, Array]], Awaitable[object]] | None = None
    # If this is set, `run` leaves the kept outputs unwritten, and later requests fill them.
    is_blank: bool = False


class Received(NamedTuple):
    """A request's body before it is checked.

    Unless `may_plan` is set, a graph that has no cached plan raises NotPlannedError. A long one,
    or a new program to prepare, raises NeedsProcessError until `planned` has the process's answer.
    """

    body: memoryview
    encoding: Encoding
    lease: Lease
    may_plan: bool
    planned: Any = None


Check: TypeAlias = Callable[[Received], CheckedRequest]


class RequestChecker:
    """Each public method checks one kind of request; `gradient` returns the check for an op."""

    def __init__(self, service: Service) -> None:
        self._device, self._settings = service.device, service.settings
        self._block_bytes = min(BLOCK_BYTES, self._settings.max_device_bytes // 4)
        planner = Planner(self._settings.max_steps, self._block_bytes)
        self._planners = {True: planner, False: planner.without_planning()}
        self._graph_decoder = RequestDecoder("a graph", planner.graph)
        self._run_decoder = RequestDecoder("a run", planner.run)

    def gradient(self, op: Op) -> Check:
        decoder = RequestDecoder(op.name, op.check)

        def check(received: Received) -> CheckedRequest:
            reader = self._reader(received)
            options, tensors = decoder.decode(received.body, reader)
            keep = check_flag("keep", options.pop("keep", False))
            job = op.check(**options, **reader.tensors(tensors))
            return self._from_job(job, job.outputs if keep else (), reader, dict)

        return check

    def graph(self, received: Received) -> CheckedRequest:
        reader, options, tensors = self._program(self._graph_decoder, received)
        inputs = self._inputs(reader, tensors["inputs"])
        if "out_grad" in tensors:
            options |= reader.tensors({"out_grad": tensors["out_grad"]})
        keep = check_flag("keep", options.pop("keep", False))
        job = self._planners[received.may_plan].graph(inputs, **options)
        return self._from_job(job, job.outputs if keep else (), reader, arranged)

    def run(self, received: Received) -> CheckedRequest:
        reader, options, tensors = self._program(self._run_decoder, received)
        inputs, keep = self._inputs(reader, tensors["inputs"]), options.pop("keep", False)
        job = self._planners[received.may_plan].run(inputs, **options)
        return self._from_job(job, kept_outputs(keep, job), reader, arranged_outputs)

    def _program(
        self, decoder: RequestDecoder, received: Received
    ) -> tuple[FieldReader, dict[str, Any], dict[str, Raw]]:
        try:
            reader = self._reader(received)
        except TooLargeError as error:
            detail = f"steps and {error.detail}. {UNROLLED}"
            raise TooLargeError(detail, error.field) from error
        options, tensors = decoder.decode(received.body, reader)
        if received.planned:
            options["steps"] = options["steps"]._replace(planned=received.planned)
        return reader, options, tensors

    def _inputs(self, reader: FieldReader, raw: Raw) -> dict[str, Array]:
        most = TENSORS_PER_STEP * self._settings.max_steps
        if (plain := read_plain_inputs(raw, reader.encoding, most, reader.find)) is not None:
            return plain
        given = reader.entries("inputs", raw, most)
        arrays = reader.tensors({f"inputs.{name}": each for name, each in given.items()})
        return dict(zip(given, (arrays[f"inputs.{name}"] for name in given), strict=True))

    def put(self, received: Received) -> CheckedRequest:
        reader = self._reader(received)
        raw = decode_shallow(received.body, received.encoding, Raw, "tensor")
        return self._copy(reader.tensors({"tensor": raw})["tensor"], True, reader)

    def begin(self, received: Received) -> CheckedRequest:
        raw = decode_shallow(received.body, received.encoding, Raw, "tensor's type")
        outputs = {"tensor": self._reader(received).tensor_type("tensor", raw)}
        costs = outputs["tensor"].nbytes, 0, 0
        return CheckedRequest(
            lambda outputs: {}, outputs, outputs, *costs, lambda a: a["tensor"], is_blank=True
        )

    def get(self, ref: str, received: Received) -> CheckedRequest:
        return self._copy(received.lease.use(ref), False, self._reader(received))

    def _reader(self, received: Received) -> FieldReader:
        body, encoding, lease, *_ = received
        return FieldReader(body, encoding, self._settings.max_json_bytes, lease.use)

    def _from_job(
        self, job: Job, kept: Collection[str], reader: FieldReader, arrange: Callable[[Any], object]
    ) -> CheckedRequest:
        uploads = [a for a in job.inputs.values() if id(a) not in reader.resident_ids]
        size, seconds = self._job_costs(job, uploads, kept)
        seconds += reader.unread_numbers * SECONDS_PER_NUMBER
        kept_bytes = total_bytes([job.outputs[name] for name in kept])
        is_timed = kept_bytes <= QUICKLY_KEPT_BYTES and not reader.unread_numbers
        kind = job.family, job.spec, size, kept_bytes, *job.outputs.values()
        timing_key = hash(kind) if is_timed else None
        costs = size, reader.decoded_bytes, seconds
        run = self._runner(job, reader)
        return CheckedRequest(
            run, job.outputs, kept, *costs, arrange, timing_key, job.heaviest_step
        )

    def _runner(
        self, job: Job, reader: FieldReader | None
    ) -> Callable[[Mapping[str, Array]], dict[str, float]]:
        if not (reader and reader.unread_numbers):
            return partial(self._device.run_from_host, job)

        def run(outputs: Mapping[str, Array]) -> dict[str, float]:
            read = job._replace(inputs=reader.with_lists_read(job.inputs))
            return self._device.run_from_host(read, outputs)

        return run

    def _job_costs(
        self, job: Job, uploads: Sequence[Array], kept: Collection[str]
    ) -> tuple[int, float]:
        """Returns the device memory that the job must claim, and a lower estimate of its time."""
        moved = total_bytes([*uploads, *(a for name, a in job.outputs.items() if name not in kept)])
        seconds = self._device.least_seconds(job.work, moved) + job.kernel_runs * SECONDS_PER_KERNEL
        return self._device.peak_memory(job, uploads, bool(kept)), seconds

    def _copy(self, source: Array, keep: bool, reader: FieldReader) -> CheckedRequest:
        def run(outputs: Mapping[str, Array]) -> dict[str, float]:
            read = reader.with_lists_read({"tensor": source})
            seconds = self._device.copy(read["tensor"], outputs["tensor"])
            return {"upload" if keep else "download": seconds}

        outputs = {"tensor": TensorType(source.shape, source.dtype)}
        size, seconds = source.nbytes * keep, self._least_seconds(0, source.nbytes, reader)
        kept = ["tensor"] * keep
        return CheckedRequest(
            run, outputs, kept, size, reader.decoded_bytes, seconds, lambda a: a["tensor"]
        )

    def _least_seconds(self, work: int, moved: int, reader: FieldReader) -> float:
        return self._device.least_seconds(work, moved) + reader.unread_numbers * SECONDS_PER_NUMBER


def kept_outputs(keep: object, job: Job) -> Collection[str]:
    """Returns the outputs that /run's `keep` selects. It is a flag or a list of output keys."""
    if isinstance(keep, bool):
        return job.outputs if keep else ()
    if not isinstance(keep, list) or any(
        not isinstance(key, str) or f"outputs.{key}" not in job.outputs for key in keep
    ):
        raise wrong("keep", "true, false, or a list of some of the outputs", keep)
    return {f"outputs.{key}" for key in keep}


def arranged_outputs(outputs: Mapping[str, Any]) -> object:
    return {"outputs": {name.removeprefix("outputs."): each for name, each in outputs.items()}}
