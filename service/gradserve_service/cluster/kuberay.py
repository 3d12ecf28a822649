"""The application for a RayService, set by the same GRADSERVE_* variables as the command."""

from typing import Any

from gradserve_service.cli import cluster, cluster_settings
from gradserve_service.cluster.application import application, check_scaling
from gradserve_service.exposure import check_exposure
from gradserve_service.service import StartError


def build(arguments: dict[str, str]) -> Any:
    if arguments:
        raise StartError("the application takes no args; set GRADSERVE_* variables instead")
    settings, listening, scaling = cluster_settings(cluster.make_context("cluster", []).params)
    check_exposure(settings, listening)
    check_scaling(settings, scaling)
    return application(settings, scaling)
