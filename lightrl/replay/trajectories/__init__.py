"""IMPALA's replay, which holds whole trajectories."""
