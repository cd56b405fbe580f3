"""What is stored: records, dtypes, the entry ABI, and reading bundles."""
