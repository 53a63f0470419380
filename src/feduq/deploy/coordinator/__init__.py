"""What runs at the coordinator: the service that sites connect to, and the jobs that use it."""
