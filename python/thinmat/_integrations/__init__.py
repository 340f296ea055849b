"""What other libraries must be taught. None of them is imported until a user imports it."""
