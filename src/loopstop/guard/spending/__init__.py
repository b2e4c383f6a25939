"""What requests use (`spend`), and its limits: `budgets`, `checkpoints` and a subscription's `windows`."""
