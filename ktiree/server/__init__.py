"""The HTTP server, which translates requests of OpenAI's and Anthropic's APIs into the engine's jobs."""
