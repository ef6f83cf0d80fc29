"""The coordinator and the agents."""
