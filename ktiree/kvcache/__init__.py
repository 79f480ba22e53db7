"""The state of sequences: pages, block tables, sparse selection and dumps."""
