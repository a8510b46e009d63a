"""OpenAI's Responses API, without its stored state. A request is a chat in other words."""
