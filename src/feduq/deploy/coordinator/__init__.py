"""The coordinator's side of a deployment: the service that sites connect to, and a job's requests to them."""
