"""The rules: pure functions of state, limits and time. `table` lists them all."""
