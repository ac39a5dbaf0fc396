"""The client for OpenAI-compatible models: requests, provider differences, prices and reply parsing."""
