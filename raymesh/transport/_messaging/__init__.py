"""Messages between two endpoints: who waits for what, and which back end moves it."""
