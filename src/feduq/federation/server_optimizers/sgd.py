"""Plain SGD at the coordinator. At a rate of 1, it is the averaging of FedAvg."""

from feduq.federation.server_optimizers.server_optimizer import ServerOptimizer

SERVER_SGD = ServerOptimizer(lambda delta, state, shapes: delta, default_lr=1.0)
