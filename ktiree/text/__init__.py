"""Tokenizers, chat templates, streaming detokenization, tool call parsing and constrained decoding."""
