"""The IR's operations, implemented with numpy."""
