"""What a model predicts. A task owns its targets, its loss, its answer, its metrics and how they are shown."""
