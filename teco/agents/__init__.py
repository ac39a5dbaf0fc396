"""The agents: optimizer, reflector, learner, experimenter and spec drafter, and the tool loop that they share."""
