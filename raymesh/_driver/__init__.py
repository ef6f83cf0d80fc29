"""The driver's side: the mesh, its groups and the run loop."""
