"""`mean`, `var`, `amax`, `amin` and `cumsum`, on the row engine."""
