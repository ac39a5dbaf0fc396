"""The learner agent, which draws hypotheses from documentation and source code."""
