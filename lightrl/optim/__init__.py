"""What turns a loss into new weights, and keeps target networks."""

from lightrl.optim.targets import soft_update, target_copy

__all__ = ["soft_update", "target_copy"]
