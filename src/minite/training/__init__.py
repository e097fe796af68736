"""The RL loop and its parts."""
