"""Sockets: connecting, proving the secret, and moving bytes and frames."""
