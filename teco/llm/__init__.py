"""The client for OpenAI-compatible models.

client.py     ChatModel, which agents call; it records and replays requests
providers.py  the request body. Add a workaround here when a provider rejects part of a request
prices.py     token counts and cost. Add a model's price to `_LIST_PRICES`
replies.py    reply parsing. Add a provider's unusual reply format here
endpoint.py   HTTP, deadlines and redaction of keys
settings.py   the model's name, address and limits
"""
