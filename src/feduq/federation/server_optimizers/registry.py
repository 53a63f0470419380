"""All server optimisers, by the name that the setting `server_optimizer` gives them."""

from feduq.federation.server_optimizers.adam import SERVER_ADAM
from feduq.federation.server_optimizers.momentum import SERVER_MOMENTUM
from feduq.federation.server_optimizers.muon import SERVER_MUON
from feduq.federation.server_optimizers.sgd import SERVER_SGD

SERVER_OPTIMIZERS = {"sgd": SERVER_SGD, "momentum": SERVER_MOMENTUM, "adam": SERVER_ADAM, "muon": SERVER_MUON}


def extrapolation(name: str, server_lr: float) -> float:
    """Return the factor by which the server optimiser of that name lengthens the workers' steps on purpose."""
    return server_lr if SERVER_OPTIMIZERS[name].extrapolates else 1.0
