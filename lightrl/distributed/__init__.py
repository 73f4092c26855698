"""Other processes: the worker pool, its transports, shared weights and the learners' collectives."""
