"""What runs have used and cost: the ledger, its store and totals."""
