"""What the sampler hands to rewards, the learner and the tools."""
