"""Running a model and a guide into one table of log-densities, on either back end."""
