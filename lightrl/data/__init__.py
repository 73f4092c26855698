"""Examples for the autoencoders: finding them, reading them, and bringing them to one form."""
