"""Recording a model's ops as it runs: their inputs, their results, and each op's own share of each gradient."""
