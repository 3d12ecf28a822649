"""Rewrites openapi.json from the app. `make generate` runs it."""

import json
from pathlib import Path

from gradserve_service.app import create_app
from gradserve_service.config.settings import Settings
from gradserve_service.service import Service

spec = create_app(Service(Settings(device="cpu"))).openapi()
Path(__file__).with_name("openapi.json").write_text(json.dumps(spec, indent=2) + "\n")
