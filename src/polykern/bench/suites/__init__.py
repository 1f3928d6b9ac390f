"""One module for each name that `polykern bench` takes."""
