"""The MCP server: a coding agent writes the rewrites, and TECO evaluates them and stores what worked."""
