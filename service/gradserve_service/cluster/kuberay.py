"""Builds the application for a RayService, from the same GRADSERVE_* variables as the command."""

from typing import Any

import click

from gradserve_service.cluster.application import application, check_scaling
from gradserve_service.config.reading import CLUSTER_FLAGS, cluster_settings
from gradserve_service.config.settings import StartError
from gradserve_service.http.exposure import check_exposure


def build(arguments: dict[str, str]) -> Any:
    if arguments:
        raise StartError("the application takes no args; set GRADSERVE_* variables instead")
    command = click.command("cluster")(CLUSTER_FLAGS(lambda: None))
    settings, listening, scaling = cluster_settings(command.make_context("cluster", []).params)
    check_exposure(settings, listening)
    check_scaling(settings, scaling)
    return application(settings, scaling)
