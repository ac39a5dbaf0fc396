"""The reflector agent, which draws lessons from finished runs."""
