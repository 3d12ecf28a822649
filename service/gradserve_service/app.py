"""Puts the FastAPI app together."""

from dataclasses import asdict
from importlib.metadata import version
from typing import Literal

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from pydantic import BaseModel, Field

from gradserve_core.dtypes import MAX_RANK, NAMES
from gradserve_kernels.devices import Device
from gradserve_kernels.ops import OPS
from gradserve_service import problems, spec
from gradserve_service.gradients import add_gradient_routes
from gradserve_service.settings import Limits
from gradserve_service.tracing import Tracing


class Health(BaseModel):
    status: Literal["ok"] = "ok"


class Info(BaseModel):
    version: str
    device: str = Field(description="`cpu` or `cuda:N`.")
    device_detail: str = Field(description="The GPU's name, or why the CPU is used.")
    ops: dict[str, list[str]] = Field(description="Each op's dtypes.")
    limits: dict[str, int]


def create_app(device: Device, limits: Limits) -> FastAPI:
    app = FastAPIOffline(
        title="gradserve",
        version=version("gradserve"),
        description=spec.DESCRIPTION,
        redoc_url=None,
        redirect_slashes=False,
        swagger_ui_parameters={"tryItOutEnabled": True, "validatorUrl": None},
        generate_unique_id_function=lambda route: route.name,
    )
    app.add_middleware(Tracing)
    problems.add_handlers(app)
    add_gradient_routes(app, device, limits)
    about = Info(
        version=app.version,
        device=device.name,
        device_detail=device.description,
        ops={op.name: [NAMES[dtype] for dtype in op.dtypes] for op in OPS},
        limits=asdict(limits) | {"max_rank": MAX_RANK},
    )

    @app.head("/health/live", include_in_schema=False)
    @app.get("/health/live", tags=["service"])
    async def live() -> Health:
        """Answers while the process runs."""
        return Health()

    @app.head("/health/ready", include_in_schema=False)
    @app.get("/health/ready", tags=["service"])
    async def ready() -> Health:
        """Answers while the service takes work."""
        return Health()

    @app.get("/info", tags=["service"])
    async def info() -> Info:
        """The version, the device, the ops and the limits."""
        return about

    spec.add_shared_schemas(app)
    return app
