"""OpenAI's bodies and replies, which its routes and its batch files share."""
