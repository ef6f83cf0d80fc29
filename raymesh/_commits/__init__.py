"""Sharded commits: their parts in the members' memory and on disk, and restoring from them."""
