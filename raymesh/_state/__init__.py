"""`State`: models, optimizers and the like, as the dictionary that a commit holds."""
