"""Ways to bring an NVFP4 model closer to its BF16 self before RL. All keep the gap at zero."""
