"""`barrier`, `broadcast` and `all_gather`, agreed through rank 0."""
