"""Boosting on the members: the job, its rounds, their metrics and their commits."""
