"""Memory and queues that processes share."""
