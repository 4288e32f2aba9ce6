"""The estimators of a policy's value, which serve both evaluating and learning."""
