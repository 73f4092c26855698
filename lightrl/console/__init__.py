"""What lightrl prints."""
