"""Cutting a model in two: a head for the core, and its last selection for the host."""
