"""`samedraw check --url`: looks for faults of sampling in any server with OpenAI's API."""
