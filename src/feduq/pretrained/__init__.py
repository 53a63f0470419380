"""Pretrained text and image encoders from Hugging Face: opening them, their features, and the cache of those."""
