"""Credit: how much a sender may push before its receiver has taken any of it."""

CREDIT = 4 * 1024 * 1024
"""How many bytes of one sender's pushed messages may be on their way or wait at a receiver."""
FIRST_CREDIT = 256 * 1024
"""The part of that which a new sender has before its receiver has granted the rest."""
