"""Real sites, over Flower. docs/deployment.md has the threat model."""

import os
from importlib.util import find_spec

from feduq.errors import FeduqError

if find_spec("flwr") is None:
    raise FeduqError("Real sites need the extra deploy. Install it with: pip install '.[deploy]'")

# Flower reads these when it is imported, and so does the SuperLink that inherits them.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
