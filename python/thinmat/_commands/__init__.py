"""The commands that work on Hugging Face models. They import transformers only when they run."""
