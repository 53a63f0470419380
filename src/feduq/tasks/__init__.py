"""What a model predicts. A task owns its targets, loss, outputs, conformal score and basic metrics."""
