"""The only place that takes an address or reads memory by one."""
