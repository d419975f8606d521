"""The benchmark behind `bin/bench`. A suite is a generator of rows, in the module of its name."""
