"""Other systems' logs: monitored, or used to replay an agent."""
