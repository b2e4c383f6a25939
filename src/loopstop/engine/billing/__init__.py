"""What all requests pay by: the prices, the `ledger` over the store, and the budget of `loopstop run`."""
