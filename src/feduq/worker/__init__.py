"""The code that runs beside a worker's data: the engines of local training, and the workers that use them."""
