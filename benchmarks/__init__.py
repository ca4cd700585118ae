"""What crewwatch costs, beside its peers. `make bench ARGS=--help` lists the options."""
