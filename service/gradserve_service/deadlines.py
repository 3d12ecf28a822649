"""The errors for a job that would pass its deadline, or has."""

from gradserve_core.errors import DeadlineExceededError
from gradserve_service.orders import Order


def refuse_if_hopeless(order: Order, deadline: float) -> None:
    if order.least_seconds > deadline:
        estimate = _duration(order.least_seconds)
        raise _error(order, f"the job would take {estimate} or more here, which is past", deadline)


def stopped(order: Order, deadline: float) -> DeadlineExceededError:
    return _error(order, "the job was stopped at", deadline)


def _error(order: Order, outcome: str, deadline: float) -> DeadlineExceededError:
    detail = f"{outcome} the server's --deadline-seconds, {deadline:g}"
    if step := order.heaviest_step:
        hint = "if that is larger than you meant, check how its operands broadcast"
        return DeadlineExceededError(
            f"{detail}. Its largest {step.description}; {hint}", step.field
        )
    shapes = " and ".join(f"{name} has shape {list(a.shape)}" for name, a in order.outputs.items())
    return DeadlineExceededError(f"{detail}; {shapes}")


def _duration(seconds: float) -> str:
    for unit, size in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * size:
            return f"{seconds // size:,.0f} {unit}"
    return f"{seconds:.3g} seconds"
