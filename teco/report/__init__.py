"""Renders results for people: in the terminal, as HTML and as Markdown."""
