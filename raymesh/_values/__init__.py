"""A value as a pickled skeleton and the bytes of its tensors, and the way back."""
