from places import mount, place, short_pauses  # noqa: F401
