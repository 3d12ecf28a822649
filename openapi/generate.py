"""Rewrites openapi.json from the app. `make openapi` runs it."""

import json
from pathlib import Path

from gradserve_kernels.devices import open_device
from gradserve_service.app import create_app
from gradserve_service.settings import Limits

spec = create_app(open_device("cpu"), Limits()).openapi()
Path(__file__).with_name("openapi.json").write_text(json.dumps(spec, indent=2) + "\n")
