"""Drives the coordinator's core against a model of Ray, on a clock of its own."""
