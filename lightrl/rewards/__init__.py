"""From the rewards that a task pays to those that a loss sees."""
