"""The placement evaluator: the only code that holds placement policy."""
