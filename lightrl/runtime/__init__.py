"""What a run needs of its process and its machine: the clock, devices, seeds and limits."""
