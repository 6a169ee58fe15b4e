"""The experiments of "Projection Free Dynamic Online Learning", and of the papers it cites."""
