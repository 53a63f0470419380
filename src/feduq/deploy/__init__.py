"""Training across real sites, with Flower as the transport. docs/threat-model.md has the threat model."""

import os

from feduq.errors import need_extra

need_extra("deploy", "flwr", "Real sites need")

# Flower reads these when it is imported, and so does the SuperLink that inherits them.
os.environ.update(FLWR_TELEMETRY_ENABLED="0", FLWR_DISABLE_UPDATE_CHECK="1")
