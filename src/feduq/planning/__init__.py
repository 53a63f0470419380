"""Making every choice of a job: from its arguments and the workers' answers to a plan."""
