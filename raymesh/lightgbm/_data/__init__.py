"""From the user's tables, arrays and files to each member's shard of encoded rows."""
