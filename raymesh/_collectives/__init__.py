"""`barrier`, `broadcast` and `all_gather`."""
