"""A process's place in its group, and the one table where the group's ranks meet."""
