"""HTTP: the requests of OpenAI's and Anthropic's APIs, and their translation to the engine's."""
