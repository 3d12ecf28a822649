"""Benchmarks, which start their servers the way that the tests do."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent / "tests/support"))
