"""Encoders, recurrent cores, action distributions and the policies built from them."""
