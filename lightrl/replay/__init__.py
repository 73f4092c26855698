"""Experience replay: uniform or prioritised, with n-step returns and sequences."""
