"""Published versions: their layouts, who holds which pieces, and how readers get theirs."""
