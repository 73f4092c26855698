"""Where batches come from: rollouts in this process or in workers, and workers that learn for themselves."""
