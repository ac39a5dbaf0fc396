"""The experimenter agent, which tests a hypothesis. It writes code with the optimizer's prompts."""
