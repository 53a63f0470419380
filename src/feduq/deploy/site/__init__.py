"""A site's side of a deployment: the code that runs beside its data and decides what may leave."""
