"""The one boundary to Gymnasium, envpool and torchrl environments, and the tasks that ship with lightrl."""
