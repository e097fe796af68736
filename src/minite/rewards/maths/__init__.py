"""The `math` reward: find the final answer, spell it in one way, and compare it with the label.

docs/rewards.md gives the rules. A comparison can run for ever, so only a worker process makes one.
"""
