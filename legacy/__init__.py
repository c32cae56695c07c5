"""What the stored checkpoints and runs of releases 0.1.0 and 0.2.0 need: their ring network, and its game.

No other package imports this one. `networks.storage` loads `loading` by name when it opens such a file.
"""
