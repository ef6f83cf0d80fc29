"""The built-in back ends."""
