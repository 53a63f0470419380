"""Aggregators: the ways to combine one round's updates of a member into one."""
