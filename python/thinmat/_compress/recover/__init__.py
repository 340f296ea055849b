"""Winning a pruned model's quality back, by distillation from the dense one."""
