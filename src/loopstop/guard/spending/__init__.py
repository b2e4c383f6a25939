"""What requests use (`spend`), and whether that fits their limits (`budgets`)."""
