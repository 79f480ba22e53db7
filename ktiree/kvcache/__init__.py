"""The paged KV cache: pages, block tables, the prefix cache, sparse block selection and saved sequences."""
