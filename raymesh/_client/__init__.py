"""All that a process needs to take part in a mesh. Members, guests and drivers each have one."""
