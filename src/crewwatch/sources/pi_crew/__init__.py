"""pi-crew: run folders of JSON files and logs."""
