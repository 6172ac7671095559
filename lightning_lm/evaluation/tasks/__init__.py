"""Any task on any model: lm-evaluation-harness's, or a file of the user's own."""
