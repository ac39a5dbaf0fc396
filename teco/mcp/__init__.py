"""TECO as an MCP server: a coding agent optimises, and TECO is its evaluator and its memory."""
