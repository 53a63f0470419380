"""One typed class for each question that the coordinator asks about the workers' rows."""
