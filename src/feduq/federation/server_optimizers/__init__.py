"""Server optimisers (Reddi et al.): how a round's combined delta moves a member's trainable weights."""
