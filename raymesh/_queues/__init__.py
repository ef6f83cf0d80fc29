"""Mesh-wide queues: the coordinator matches puts with takes, and values travel directly."""
