"""Scaling decisions, as pure functions."""
