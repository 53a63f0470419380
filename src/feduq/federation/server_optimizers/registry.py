"""All server optimisers, by the name that the setting `server_optimizer` gives them."""

from feduq.federation.server_optimizers.adam import SERVER_ADAM
from feduq.federation.server_optimizers.momentum import SERVER_MOMENTUM
from feduq.federation.server_optimizers.sgd import SERVER_SGD

SERVER_OPTIMIZERS = {"sgd": SERVER_SGD, "momentum": SERVER_MOMENTUM, "adam": SERVER_ADAM}
