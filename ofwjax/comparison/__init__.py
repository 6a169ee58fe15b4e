"""Several methods on one problem: tuned, timed, certified and drawn."""
