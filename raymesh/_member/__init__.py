"""What runs inside a member."""
