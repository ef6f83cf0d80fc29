"""Credit: how much a sender may push before its receiver has taken any of it."""

CREDIT = 4 * 1024 * 1024
"""How many bytes of one sender's pushed messages may be on their way or wait at a receiver."""
FIRST_CREDIT = 256 * 1024
"""The part of that which a new sender has before its receiver has granted the rest."""
MESSAGE_OVERHEAD = 512
"""What a message costs besides its bytes, so that empty ones are bounded too."""


class CreditBalance:
    """One end's account with a peer, for both directions."""

    __slots__ = ("outstanding", "owed")

    def __init__(self) -> None:
        self.outstanding = CREDIT - FIRST_CREDIT
        """The cost of our pushes that the peer hasn't given back."""
        self.owed = 0
        """The cost of the peer's pushes that were taken here, and not yet given back."""

    def spend(self, cost: int) -> int:
        """Returns what is owed, which rides on the same push."""
        self.outstanding += cost
        owed, self.owed = self.owed, 0
        return owed

    def refund(self, cost: int, owed: int) -> None:
        """Undo `spend`, for a push that never left."""
        self.outstanding -= cost
        self.owed += owed

    def take(self, cost: int) -> int:
        """Returns what is owed if that is too much to wait for a push to ride on, or else 0."""
        self.owed += cost
        return self.spend(0) if self.owed >= CREDIT // 2 else 0
