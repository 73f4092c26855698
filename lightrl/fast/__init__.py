"""Every shortcut, and every use of a name that torch keeps private. `Engine(fast_paths=False)` turns them all off.

Each has a plain route beside it, which it takes whenever anything could tell the two apart.
"""
